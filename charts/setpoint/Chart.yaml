apiVersion: v2
name: setpoint
description: Serves language models at a latency target, and keeps tuning them on live traffic.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.29.0-0"

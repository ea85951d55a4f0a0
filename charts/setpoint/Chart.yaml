apiVersion: v2
name: setpoint
description: Serves language models at a latency target, and keeps tuning them on live traffic.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.29.0-0"

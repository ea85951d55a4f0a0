"""Gives a stock vLLM the protocol of a Setpoint engine. It needs only vLLM and the standard library.

`--scheduler-cls` loads `scheduler` in the process that runs steps, and `--middleware` loads `middleware` in
the one that serves HTTP. The second passes admin requests to the first over `channel`.
"""

SCHEDULER, MIDDLEWARE = "setpoint_vllm.scheduler.build_scheduler", "setpoint_vllm.middleware.Middleware"

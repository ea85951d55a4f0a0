"""Gives a stock vLLM the protocol of a Setpoint engine. It needs only vLLM and the standard library.

`--scheduler-cls` loads `scheduler` in the process that runs steps, and `--middleware` loads `middleware` in
the one that serves HTTP. The second passes admin requests to the first over `channel`. In a vLLM that is
someone else's, an entry point loads `attached` in place of both flags.
"""

SCHEDULER, MIDDLEWARE = "setpoint_vllm.scheduler.build_scheduler", "setpoint_vllm.middleware.Middleware"
ENTRY_POINT_NAME, ENTRY_POINT = "setpoint", "setpoint_vllm.attached:register"

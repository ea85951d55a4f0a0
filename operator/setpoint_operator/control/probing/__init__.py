"""The control loop's side of probes: what is asked for, the extra engine, and the task that runs one."""

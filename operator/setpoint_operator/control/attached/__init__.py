"""An LLMTuner's loop: the same tuner and autoscaler, on engines that it doesn't own."""

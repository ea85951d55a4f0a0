"""The most that one request may hold."""

from setpoint_engine.core.wire import TEXT_BODY_BYTES

MAX_BODY_BYTES = TEXT_BODY_BYTES
MAX_BODY_CONTAINERS, MAX_BODY_STRINGS = 1 << 15, 1 << 17
MAX_FIELDS = 64
MAX_UNSENT_BYTES = 32 << 20  # of one answer, packed
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_TOKENS = 1 << 21  # over all choices
MAX_LOGPROB_ENTRIES = 1 << 21  # in one response
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 4096  # in logit_bias and stop_token_ids
MAX_LOGPROBS = 20
MAX_MESSAGES = 4096
MAX_SCHEMA_BYTES = 128 << 10  # also of a regex, a grammar or a list of choices
MAX_TOOLS, MAX_TOOLS_BYTES = 128, 512 << 10
# Templates print tools with indents, so their text grows with values times depth.
MAX_TOOLS_VALUES, MAX_TOOLS_DEPTH = 1 << 15, 64

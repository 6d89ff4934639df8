"""The keys under which public data sets and other trainers keep the parts of a conversation."""

import itertools

# Maps each required part of a conversation to the key that holds it.
Shape = dict[str, str]

_USUAL_PAIRS = (
    ("src", "tgt"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
)
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_RESPONSES = (
    *("output", "response", "completion", "solution", "answer", "target", "targets", "outputs"),
    "answers",
)
_OTHER_PAIRS = (
    *(pair for pair in itertools.product(_PROMPTS, _RESPONSES) if pair not in _USUAL_PAIRS),
    ("human", "assistant"),
    ("user", "assistant"),
    ("prompt", "canonical_solution"),  # HumanEval
    ("input", "content"),  # distilled reasoning sets
    ("content", "summary"),  # ChatGLM's AdvertiseGen
    ("article", "highlights"),  # CNN/DailyMail
    ("document", "summary"),  # XSum
    ("dialogue", "summary"),  # SAMSum
    ("source", "target"),
    ("问题", "回答"),
    ("问题", "答案"),
)

# A row with half of one of these is broken, even if it has a `text` too.
USUAL_SHAPES: list[Shape] = [
    *({"messages": key} for key in ("messages", "conversations", "conversation")),
    *({"prompt": prompt, "response": response} for prompt, response in _USUAL_PAIRS),
]
# In order of preference. Those after `text` have keys that also serve as a corpus's metadata.
SHAPES: list[Shape] = [
    *USUAL_SHAPES,
    {"tokens": "input_ids", "labels": "labels"},
    {"text": "text"},
    {"tokens": "input_ids"},
    *({"prompt": prompt, "response": response} for prompt, response in _OTHER_PAIRS),
]
# These hold the messages only in a row that has no other shape, and only if they are lists.
OTHER_MESSAGE_KEYS = ("contents", "dialog", "chat", "data")
# A row that is only to be answered needs no reply.
PROMPT_ONLY: list[Shape] = [{"prompt": key} for key in ("src", *_PROMPTS)]

OPTIONAL_KEYS = {
    "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "query": ("input",),
    "context": ("context",),
    "reasoning": ("reasoning_content", "reasoning", "thinking", "complex_cot"),
    "variables": ("chat_template_kwargs",),
}
MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")

"""Turns a conversation into tokens by the chat template, with loss on its replies."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from llm.arguments import DataArgument
from llm.data.chat.encoder import EncodedRow, Encoder, prompt_share
from llm.data.chat.reasoning import split_reasoning
from llm.data.chat.replies import ReplyWriter
from llm.data.chat.templates import PLACEHOLDER, ChatTemplate
from llm.data.chat.turns import Turn, all_turns, join_turns, reply_indices
from llm.data.formats.rows import RowError
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.messages import Message, is_supervised
from llm.data.schemas.transforms import THINKING_SWITCH, supervise_last_reply_only

_TOOL_KEYS = {"tools", "tool_calls"}
_OUR_KEYS = {"role", "content", "weight", "tool_call_id", "reasoning_content"}
# A short row renders each reply with all that came before it, and is tokenized with other rows.
_MAX_PLANNED_CHARACTERS = 200_000
_MAX_TURNS_WITHOUT_ROOM = 8


class ChatEncoder(Encoder):
    """Each reply is learned after exactly the prompt tokens that inference builds for it."""

    def __init__(self, tokenizer: Any, args: DataArgument, positions: int | None = None) -> None:
        super().__init__(tokenizer, args, positions)
        self.template = ChatTemplate(tokenizer, args.template_date)
        self.day = self.template.day
        source = args.chat_template or tokenizer.name_or_path
        name = f"the chat template of {source}" if source else "the chat template"
        self.replies = ReplyWriter(self.template, name, self.controls.already_templated)
        self.has_thinking_switch = THINKING_SWITCH in self.template.names

    def _plan(self, row: Conversation) -> list[str]:
        """Each reply's prompt, and then that prompt with the reply. Empty for a long row."""
        if row.text is not None:
            return super()._plan(row)
        for part in (row.variables, *row.messages):
            if any(part.get(key) for key in _TOOL_KEYS - self.template.names):
                raise RowError(
                    f"it has tools or tool calls, which {self.replies.name} leaves out. Set "
                    "chat_template to one that writes them"
                )
        messages, variables = self._messages(row), self._variables(row)
        size = sum(len(m["content"]) + len(m.get("reasoning_content", "")) + 20 for m in messages)
        if size * sum(map(is_supervised, messages)) > _MAX_PLANNED_CHARACTERS:
            return []
        return [text for part in _up_to_replies(messages) for text in self._render(part, variables)]

    def _encode(self, row: Conversation, texts: list[str]) -> EncodedRow:
        if row.text is not None:
            return super()._encode(row, texts)
        messages, variables = self._messages(row), self._variables(row)
        if texts:
            rendered = zip(_up_to_replies(messages), texts[::2], texts[1::2], strict=True)
            turns = [self._turn(part, variables, both) for part, *both in rendered]
        else:
            last_fits = self._last_turn_fits(messages, variables)
            turns = list(self._turns(messages, variables)) if last_fits else []
        fits = bool(turns) and self._fits(turns)
        shorten = self._keep_oldest if self.lengths.long_rows == "balance" else self._keep_newest
        turns = turns if fits else shorten(messages, variables)

        keys = {key for message in row.messages for key in message} - _OUR_KEYS
        unread = frozenset((keys | variables.keys()) - self.template.names)
        encoded = EncodedRow(join_turns(turns, self.lengths.example), not fits, unread)
        if len(messages) < len(row.messages):
            encoded.remarks.add("messages after the last reply are not used")
        return encoded

    def _variables(self, row: Conversation) -> dict[str, Any]:
        """A reply that reasons follows the prompt with which the model is asked to reason."""
        is_decided = row.variables.keys() & {THINKING_SWITCH, "thinking"}
        skips_empty = self.args.ignore_empty_think and self.has_thinking_switch
        if is_decided or not (skips_empty or self.template.thinks_only_if_asked):
            return row.variables
        replies = filter(is_supervised, row.messages)
        if not any(split_reasoning(reply, self.template.own_tags).reasoning for reply in replies):
            # With the switch off, the template writes the empty block as a part of the prompt.
            return row.variables | {THINKING_SWITCH: False} if skips_empty else row.variables
        if not self.template.thinks_only_if_asked:
            return row.variables
        self.fallbacks.add(
            f"Rows with reasoning are learned with {THINKING_SWITCH} on, which this chat template "
            "has off by default. Set it to true to have the model reason when it generates."
        )
        return row.variables | {THINKING_SWITCH: True}

    def _messages(self, row: Conversation) -> list[Message]:
        last_reply = max(i for i, message in enumerate(row.messages) if is_supervised(message))
        renames = "developer" not in self.template.names  # OpenAI's newer name for `system`
        return [
            message | {"role": "system"} if renames and message["role"] == "developer" else message
            for message in row.messages[: last_reply + 1]
        ]

    def _keep_oldest(self, messages: list[Message], variables: dict[str, Any]) -> list[Turn]:
        """Keeps the replies from the start that fit, and what there is room for of the next."""
        turns: list[Turn] = []
        for turn in self._turns(messages, variables):
            if not self._fits([turn]):
                if fitting := sum(span.end <= self.lengths.example for span in turn.earlier):
                    turns.append(turn.first(fitting))
                kept = sum(len(each.earlier) + 1 for each in turns)
                part = messages[: reply_indices(messages)[kept] + 1]
                shorten = self._truncate_exchange if turns else self._keep_newest
                return turns + shorten(supervise_last_reply_only(part), variables)
            turns.append(turn)
        return turns

    def _keep_newest(self, messages: list[Message], variables: dict[str, Any]) -> list[Turn]:
        """Keeps the system text, and the most exchanges from the end that fit, if any does."""
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]
        system = [message for message in messages[: starts[0]] if message["role"] != "assistant"]

        def newest(count: int) -> list[Message]:
            return system + messages[starts[-count] :]

        has_greeting = len(system) < starts[0]  # then all exchanges are less than the whole
        counts = range(1, min(len(starts) + has_greeting, self.lengths.example))
        if counts and not self._last_turn_fits(newest(1), variables):
            counts = range(0)  # or each step of the search would tokenize a huge last exchange
        most = bisect.bisect(
            counts, False, key=lambda n: not self._last_turn_fits(newest(n), variables)
        )
        # Where a template drops old reasoning, an earlier turn may be longer than the last.
        for count in range(most, 0, -1):
            if self._fits(turns := list(self._turns(newest(count), variables))):
                return turns
        if not self.lengths.cuts:
            return []
        return self._truncate_exchange(newest(1) if starts[1:] else messages, variables)

    def _fits(self, turns: list[Turn]) -> bool:
        return all(turn.length <= self.lengths.example for turn in turns)

    def _last_turn_fits(self, messages: list[Message], variables: dict[str, Any]) -> bool:
        return self._fits([self._turn(messages, variables)])

    def _turns(self, messages: list[Message], variables: dict[str, Any]) -> Iterator[Turn]:
        return all_turns(messages, lambda part: self._turn(part, variables))

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> list[str]:
        prompt = self.template.render(messages[:-1], variables, ask=True)
        for index in range(len(messages) - 2, -1, -1):
            role, content = messages[index]["role"], messages[index]["content"]
            if role == "assistant":
                break
            if content.strip() not in prompt and not self._renders_content(
                messages[:-1], index, variables
            ):
                raise RowError(
                    f"the chat template leaves its {role} message out. Move that text, or set "
                    "chat_template"
                )
        if (reply := self.replies.from_template(prompt, messages, variables)) is None:
            reply = self.replies.assembled(prompt, messages[-1], variables)
            self.fallbacks.add(
                "The chat template rewrites the prompt or the reply once the reply is finished. "
                "Such replies are learned as the model writes them, after the inference prompt."
            )
        return [prompt, prompt + reply]

    def _renders_content(
        self, messages: list[Message], index: int, variables: dict[str, Any]
    ) -> bool:
        """Whether a message's text, if it has any, reaches the model in some form."""
        if not messages[index]["content"].strip():
            return True
        marked = [
            *messages[:index],
            messages[index] | {"content": PLACEHOLDER},
            *messages[index + 1 :],
        ]
        ask = messages[-1]["role"] != "assistant"
        return PLACEHOLDER.lower() in self.template.render(marked, variables, ask).lower()

    def _turn(
        self, messages: list[Message], variables: dict[str, Any], texts: Sequence[str] = ()
    ) -> Turn:
        prompt_text, text = texts or self._render(messages, variables)
        prompt, whole = self.tokens(prompt_text), self.tokens(text)
        # Inference can never produce a token that spans the end of the prompt.
        seamless = whole[: len(prompt)] == prompt
        reply = whole[len(prompt) :] if seamless else self.continuation(text[len(prompt_text) :])
        usual, after_calls = self.template.end_of_reply, self.template.end_of_call
        if usual is None or after_calls is None:
            self.fallbacks.add("The chat template has no end token, so replies end with EOS.")
            return Turn(prompt, [*reply, self.eos], [])
        for end in range(len(reply), 0, -1):
            if reply[end - 1] in (usual, after_calls):
                return Turn(prompt, reply[:end], reply[end:])
        return Turn(prompt, [*reply, after_calls if "tool_calls" in messages[-1] else usual], [])

    def _truncate_exchange(self, messages: list[Message], variables: dict[str, Any]) -> list[Turn]:
        """Shortens one exchange: the user's text to its share, then replies on the right."""
        turns = self._turns(messages, variables)
        end, excess = self._excess(first := next(turns), messages, variables)
        kept, without_room = [], 0
        for turn in itertools.chain([first], turns):
            if (turn := turn.without(end, excess).cut_to(self.lengths.example)).reply:
                kept.append(turn)
            # A prompt may shrink as the template drops reasoning, but not after so many more turns.
            without_room = 0 if turn.reply else without_room + 1
            if without_room == _MAX_TURNS_WITHOUT_ROOM:
                break
        return kept

    def _excess(
        self, first: Turn, messages: list[Message], variables: dict[str, Any]
    ) -> tuple[int, int]:
        """Where the user's text ends in the prompt, and how many of its tokens must go."""
        users = [i for i, message in enumerate(messages) if message["role"] == "user"]
        # Of an exchange with tool calls, all that follows the first prompt needs room.
        last = first if len(reply_indices(messages)) == 1 else self._turn(messages, variables)
        excess = len(first.prompt) - self.lengths.prompt_room(last.length - len(first.prompt))
        if not users or (excess <= 0 and self.lengths.long_rows != "balance"):
            return 0, 0
        # The user's text alone is cut, so that the template's tokens on both sides stay.
        marked = [*messages[: users[-1]], {**messages[users[-1]], "content": PLACEHOLDER}]
        closing = self.template.render(marked, variables, ask=True).partition(PLACEHOLDER)[2]
        asked = self.template.render(messages[: users[-1] + 1], variables, ask=True)
        end = len(self.tokens(asked)) - len(self.tokens(closing))
        text = len(self.tokens(messages[users[-1]]["content"]))
        room = self.lengths.example - (len(first.prompt) - text)
        if self.lengths.long_rows == "balance":
            excess = max(text - max(prompt_share(text, len(first.reply), room), 1), 0)
        elif excess >= text:
            # The system text alone fills src_length, so text and reply share what is left.
            excess = max(text - max(room // 2, room - len(first.reply)), 0)
        return end, excess if excess < text else 0


def make_encoder(tokenizer: Any, args: DataArgument, positions: int | None = None) -> Encoder:
    return (ChatEncoder if tokenizer.chat_template else Encoder)(tokenizer, args, positions)


def _up_to_replies(messages: list[Message]) -> Iterator[list[Message]]:
    return (messages[: index + 1] for index in reply_indices(messages))

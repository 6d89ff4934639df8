"""`/v1/completions`: continues text or token ids, and scores them with `echo` and `logprobs`."""

from collections.abc import Iterator, Sequence
from typing import Any

from llm.data.long_texts import encode_in_pieces, plain_encoder
from llm.inference.requests import StepOutput, TokenLogprob
from llm.serving.generation import Generation, Json, finish_reason
from llm.serving.models import ServedModel
from llm.serving.protocol import CompletionRequest
from llm.serving.vocabulary import finite

_DEFAULT_MAX_TOKENS = 16  # OpenAI's
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class Completion(Generation):
    id_prefix, object_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._has_logprobs = request.logprobs is not None
        # For each choice, the text that is still to be echoed, and where its next token starts.
        self._echoes: dict[int, str] = {}
        self._offsets: list[int] = []
        for prompt in request.prompts:
            tokens = self._tokens(prompt) if isinstance(prompt, str) else prompt
            self.add_prompt(
                tokens,
                request.max_tokens,
                _DEFAULT_MAX_TOKENS,
                continues_text=True,
                logprobs=request.logprobs,
                prompt_logprobs=request.logprobs if request.echo else None,
            )
            text = prompt if isinstance(prompt, str) else model.tokenizer.decode(tokens)
            for _ in range(request.n):
                self._echoes |= {len(self._offsets): text} if request.echo else {}
                self._offsets.append(0 if request.echo else len(text))

    def _tokens(self, text: str) -> list[int]:
        """The client writes the whole prompt, so a special token's spelling is that token."""
        start = self.model.prompt_builder.encoder.start_tokens
        tokens = encode_in_pieces(plain_encoder(self.model.tokenizer), text)
        return tokens if tokens[: len(start)] == start else start + tokens

    def deltas(self, index: int, output: StepOutput) -> Iterator[Json]:
        delta: Json = {"text": self._echoes.pop(index, "") + output.text}
        if self._has_logprobs:
            echoed = output.prompt_logprobs or []
            tokens = [*self.choices[index].tokens[: len(echoed)], *output.tokens]
            delta["logprobs"] = self._logprobs(index, tokens, [*echoed, *output.logprobs])
        if output.reply:
            delta["finish_reason"] = finish_reason(output.reply)
        if any(delta.values()):
            yield delta

    def whole(self, index: int, deltas: list[Json]) -> Json:
        choice = deltas[-1] | {"text": "".join(delta["text"] for delta in deltas)}
        if self._has_logprobs:
            choice["logprobs"] = {
                column: [value for delta in deltas for value in delta["logprobs"][column]]
                for column in _COLUMNS
            }
        return choice

    def _logprobs(
        self, index: int, tokens: Sequence[int], entries: Sequence[TokenLogprob | None]
    ) -> Json:
        """A prompt's first token follows nothing, so it has no log-probability."""
        vocabulary = self.model.vocabulary
        columns: dict[str, list[Any]] = {column: [] for column in _COLUMNS}
        for token, entry in zip(tokens, entries, strict=True):
            top = None
            if entry:
                # If two tokens have the same text, the likelier one is kept.
                ranked = sorted([*entry.top, (token, entry.logprob)], key=lambda each: each[1])
                top = {vocabulary.text_of(each): finite(logprob) for each, logprob in ranked}
            logprob = finite(entry.logprob) if entry else None
            row = (vocabulary.text_of(token), logprob, top, self._offsets[index])
            for column, value in zip(_COLUMNS, row, strict=True):
                columns[column].append(value)
            # In UTF-8, every byte but those of the form 10xxxxxx starts a character.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in vocabulary.bytes_of(token))
        return columns

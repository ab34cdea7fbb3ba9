"""Holds a request's text to a pattern, a list of choices or a JSON schema. llguidance says which ids may come next."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from blt.errors import BLTError, require

if TYPE_CHECKING:
    from llguidance import LLMatcher

LONGEST_CONSTRAINT = 2**17  # Characters.
_SPECIAL = b"\xff"  # Starts the tokens that llguidance matches with no text. Valid UTF-8 never holds it.
# Otherwise it would tokenize whatever text is certain to come, and allow only the first of those tokens.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# With a free choice of white space, a weak model may write nothing else.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_TRIAL_SECONDS = 1
_REMEMBERED_VALUES = 2**18
_BIASES = np.array([-np.inf] + [0] * 255, np.float32)  # By llguidance's value for a token.


@lru_cache(maxsize=256)
def grammar_of(regex: str | None, choices: tuple[str, ...] | None, schema: str | None) -> str | None:
    """In llguidance's form. What cannot be met, or would take long to compile, is refused."""
    given = {"regex": regex, "choices": choices, "json_schema": schema}
    if not (keys := [key for key, value in given.items() if value is not None]):
        return None
    require(len(keys) == 1, f"give only one of {' and '.join(keys)}")
    size = len(regex or schema or "") + sum(len(each) + 1 for each in choices or ())
    require(size <= LONGEST_CONSTRAINT, f"{keys[0]} can have at most {LONGEST_CONSTRAINT:,} characters")
    require(
        not re.search("[\ud800-\udfff]", regex or "".join(choices or ())), f"{keys[0]} must be valid UTF-8"
    )
    from llguidance import regex_to_lark

    if regex is not None:
        # It would read both of these as other patterns.
        require(not (len(regex) - len(regex.rstrip("\\"))) % 2, "regex ends with a lone backslash")
        require(
            not ("\n" in regex and re.search(r"\(\?[a-z]*x", regex)), "regex with the flag x must be one line"
        )
        rule = f"/{regex_to_lark(regex, 'dws')}/" if regex else '""'
    elif choices is not None:
        require(choices, "choices cannot be empty")
        rule = f"CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"
    else:
        rule = f"%json {schema}"
    grammar = f"{_OPTIONS}start: {rule}"
    program = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py")), str(_TRIAL_SECONDS)]
    trial = subprocess.run(program, input=grammar.encode(), capture_output=True, check=False)
    require(not trial.returncode, f"{keys[0]} is too complex, or too deeply nested")
    require(not trial.stdout, f"{keys[0]} cannot be used: {_cause(trial.stdout.decode())}")
    return grammar


def _cause(error: str) -> str:
    """Without llguidance's quotes of the grammar, and of its own state."""
    if error.startswith("NoExtensionBias"):
        return "no text that the model can write matches it"
    found = re.search("^error: (.*)", error, re.MULTILINE) or re.match(r"(?:at [\d()]+: )?(.*)", error)
    return found[1][:200] if found else ""


def schema_text(schema: Any) -> str:
    """From a dict, its JSON, or a class of pydantic's."""
    try:
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        schema = json.loads(schema) if isinstance(schema, str) else schema
        require(isinstance(schema, dict), f"it must be an object, not {schema!r:.40}")
        return json.dumps(schema | {"x-guidance": _JSON_STYLE}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise BLTError(f"json_schema is not a JSON schema: {error}") from None


class _Vocabulary:
    """llguidance gets each spelling once. Two more tokens stand for the ids that never come, and those that end a text."""

    def __init__(self, spellings: Sequence[bytes], end_ids: Sequence[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        texts = [each for each in dict.fromkeys(spellings) if each and _SPECIAL not in each]
        self.tokens = {each: index for index, each in enumerate(texts)}
        self.token_of_id = np.array([self.tokens.get(each, len(texts)) for each in spellings])
        self.token_of_id[list(end_ids)] = len(texts) + 1
        tokens = [*texts, _SPECIAL + b"never", _SPECIAL + b"end"]
        wrapper = TokenizerWrapper(
            _NoTokenizer(tokens=tokens, eos_token_id=len(texts) + 1, bos_token_id=None)
        )
        self.tokenizer = LLTokenizer(wrapper, slices=None if len(texts) > 256 else [])
        # Most steps allow the same as some earlier one.
        self.biases = lru_cache(maxsize=_REMEMBERED_VALUES // len(spellings))(self._biases)

    def _biases(self, allowed: bytes) -> np.ndarray:
        return _BIASES.take(np.frombuffer(allowed, np.uint8).take(self.token_of_id))


class _NoTokenizer(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return []


@lru_cache(maxsize=4)
def _vocabulary(spellings: tuple[bytes, ...], end_ids: tuple[int, ...]) -> _Vocabulary:
    return _Vocabulary(spellings, end_ids)


@lru_cache(maxsize=32)
def _compiled(grammar: str, vocabulary: _Vocabulary) -> "LLMatcher":
    from llguidance import LLMatcher

    return LLMatcher(vocabulary.tokenizer, grammar, log_level=0)


class Constraint:
    """One request's place in a grammar. Only `biases` raises, so that a failure is one of a step."""

    def __init__(self, grammar: str, spellings: Sequence[bytes], end_ids: Sequence[int]) -> None:
        self.vocabulary = _vocabulary(tuple(spellings), tuple(end_ids))
        self._start = _compiled(grammar, self.vocabulary)
        self.matcher = self._start.deep_copy()
        self._allowed = self.matcher.compute_logit_bias()

    def add(self, spelling: bytes) -> None:
        self.matcher.consume_token(self.vocabulary.tokens[spelling])
        self._allowed = self.matcher.compute_logit_bias()

    def biases(self) -> np.ndarray:
        """[ids]: minus infinity for those that cannot come next, and 0 for the rest."""
        if self.matcher.is_error():
            raise BLTError(
                f"The constraint cannot be followed any further: {_cause(self.matcher.get_error())}"
            )
        return self.vocabulary.biases(self._allowed)

    @property
    def matches(self) -> bool:
        return not self.matcher.is_error() and self.matcher.is_accepting()

    def accepts(self, text: bytes) -> bool:
        """Whether a text matches, wherever this request has come to."""
        matcher, tokens = (
            self._start.deep_copy(),
            [self.vocabulary.tokens.get(bytes([each]), -1) for each in text],
        )
        return -1 not in tokens and matcher.consume_tokens(tokens) and matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        """It matches, and no longer text would."""
        return bool(self._allowed[-1]) and self._allowed.count(0) == len(self._allowed) - 1 and self.matches

    def __deepcopy__(self, memo: object) -> "Constraint":
        other = object.__new__(Constraint)
        vars(other).update(vars(self), matcher=self.matcher.deep_copy())
        return other

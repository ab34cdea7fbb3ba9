"""Prompts for CUTE (Edman et al., 2024), whose files hold only inputs and labels.

The wording and the examples are this project's, so scores are not comparable with published ones.
"""

from typing import NamedTuple


class Template(NamedTuple):
    question: str
    examples: tuple[tuple[str, ...], ...]  # The inputs, then the label.
    chance: float = 0.0

    def prompt(self, inputs: list[str]) -> str:
        solved = [
            f'{self.question.format(*example[:-1])}\nAnswer: "{example[-1]}"' for example in self.examples
        ]
        return "\n\n".join([*solved, f'{self.question.format(*inputs)}\nAnswer: "'])


_FOG, _GOAT = "fog hid the old pier", "a goat ate my hat"
_INSERT, _DELETE = 'Put "{}" after every "{}" in "{}".', 'Remove every "{}" from "{}".'
_REPLACE, _SWAP = 'Replace every "{}" with "{}" in "{}".', 'Swap "{}" and "{}" in "{}".'

TEMPLATES = {
    "spell": Template('Spell "{}".', (("lantern", "l a n t e r n"), ("fig", "f i g"))),
    "spell_inverse": Template('Join "{}".', (("l a n t e r n", "lantern"), ("f i g", "fig"))),
    "contains_char": Template('Is "{}" in "{}"?', (("r", "lantern", "Yes"), ("o", "fig", "No")), 0.5),
    "contains_word": Template('Is "{}" in "{}"?', (("old", _FOG, "Yes"), ("cow", _GOAT, "No")), 0.5),
    "orth": Template(
        'Which is spelt more like "{}": "{}" or "{}"?',
        (("lantern", "pattern", "lamp", "pattern"), ("fig", "date", "fog", "fog")),
        0.5,
    ),
    "sem": Template(
        'Which is closer in meaning to "{}": "{}" or "{}"?',
        (("lantern", "pattern", "lamp", "lamp"), ("fig", "date", "fog", "date")),
        0.5,
    ),
    "ins_char": Template(_INSERT, (("o", "n", "lantern", "lanoterno"), ("r", "f", "fig", "frig"))),
    "ins_word": Template(
        _INSERT,
        (("stone", "old", _FOG, "fog hid the old stone pier"), ("red", "my", _GOAT, "a goat ate my red hat")),
    ),
    "del_char": Template(_DELETE, (("n", "lantern", "later"), ("i", "fig", "fg"))),
    "del_word": Template(_DELETE, (("old", _FOG, "fog hid the pier"), ("a", _GOAT, "goat ate my hat"))),
    "sub_char": Template(_REPLACE, (("n", "s", "lantern", "lasters"), ("i", "o", "fig", "fog"))),
    "sub_word": Template(
        _REPLACE, (("old", "new", _FOG, "fog hid the new pier"), ("hat", "map", _GOAT, "a goat ate my map"))
    ),
    "swap_char": Template(_SWAP, (("l", "t", "lantern", "tanlern"), ("f", "g", "fig", "gif"))),
    "swap_word": Template(
        _SWAP, (("fog", "pier", _FOG, "pier hid the old fog"), ("goat", "hat", _GOAT, "a hat ate my goat"))
    ),
}

"""The split that the name of a file or directory declares."""

import re
from collections.abc import Collection
from functools import cache
from itertools import pairwise

_SPLITS_BY_WORD = {
    **dict.fromkeys(["train", "training", "训练"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "eval", "evaluation", "验证"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout", "测试"], "test"),
}
# Words that say what a directory or file holds, and not which trial or fruit it is about.
_GENERIC_WORD = (
    "(?:(?:set|subset|split|data|dataset|image|img|photo|pic|picture|label|annotation|instance|list|file|dev|obj)s?"
    "|集|数据|图片)"
)
# A split word, also when it is joined to generic words, as in `testset`.
_SPLIT_WORD_PATTERN = re.compile(f"{_GENERIC_WORD}*({'|'.join(_SPLITS_BY_WORD)}){_GENERIC_WORD}*")
# Words end at digits, at punctuation, and before the uppercase letter in `instancesTest` or `COCOTest`.
_WORD_BOUNDARY_PATTERN = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@cache
def find_split_word(name: str) -> str | None:
    """Return the split of the last split word in `name`: test for `instancesTest` and `training_data_test`.

    Adjacent split words, as in `train_val`, name a union and not a split.
    """
    splits = [_parse_word(word) for word in _split_words(name)]
    if any(first and second and first != second for first, second in pairwise(splits)):
        return None
    return next(filter(None, reversed(splits)), None)


@cache
def parse_split_name(name: str) -> str | None:
    """Return the split that `name` declares by itself: `valid`, `train2017` and `test_set` do, `test_plot` does not."""
    is_generic = all(_parse_word(word) or re.fullmatch(f"{_GENERIC_WORD}+", word) for word in _split_words(name))
    return find_split_word(name) if is_generic else None


def parse_sibling_names(names: Collection[str]) -> dict[str, str]:
    """Return the split of each of `names`, the entries of one directory, that declares one.

    Any name with a split word does if a sibling has another, as in `apple_train` and `apple_test`.
    """
    splits = {name: split for name in names if (split := find_split_word(name))}
    if len(set(splits.values())) > 1:
        return splits
    return {name: split for name, split in splits.items() if parse_split_name(name)}


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD_BOUNDARY_PATTERN.split(name) if word]


def _parse_word(word: str) -> str | None:
    match = _SPLIT_WORD_PATTERN.fullmatch(word)
    return _SPLITS_BY_WORD[match[1]] if match else None

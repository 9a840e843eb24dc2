"""Which of a model's classes are defects, inferred from their names."""

import re
from collections.abc import Sequence


def compile_words(words: str, chinese_words: str) -> re.Pattern[str]:
    """Match any of the space-separated `words` as a whole word, or any of `chinese_words` anywhere."""
    return re.compile(rf"\b(?:{'|'.join(words.split())})\b|{'|'.join(chinese_words.split())}")


# Names of a class without defects.
_SOUND_PATTERN = compile_words(
    "normal healthy good sound fresh intact ok marketable undamaged unblemished perfect",
    "正常 健康 完好 良品 合格 好 新鲜",
)
# Names of defects and diseases.
_DEFECT_PATTERN = compile_words(
    r"rot rott\w+ decay\w* spoil\w* mou?ld\w* mildew\w* bruis\w+ crack\w* split broken damag\w+ defect\w* diseas\w+"
    r" blemish\w* scab\w* russet\w* shrivel\w* wither\w* wrinkl\w+ peeled peeling sunburn\w* sunscald anthracnose"
    r" blight canker blotch\w* lesions? infest\w+ infect\w+ insects? pests? worm\w* deform\w+ malform\w+ misshapen"
    r" bad reject\w* culls? abnormal unhealthy unmarketable ng",
    "烂 腐 霉 裂 病 伤 虫 坏 破 锈 皱 斑 畸形 缺陷 干条 黄皮 次品 异常 不良",
)
# Names of maturity stages, which are never inferred to be defects.
_MATURITY_PATTERN = compile_words(
    r"\w*ripe\w* \w*mature\w* young raw half full breaker turning green yellow orange pink red", "熟 青 绿 红 转色"
)
# A negation, which turns `defect` into a sound class and `good` into a defect.
_NEGATION_PATTERN = compile_words("no non not without free", "无 不 非 未")


def infer_defect_classes(classes: Sequence[str]) -> list[str]:
    """Infer the defects among a model's classes.

    A class is a defect if its name is one (`rotten`, `Gray Mold`), or if another class is the sound one (`normal`,
    `healthy`) and it is not itself a maturity stage.

    Args:
        classes: The model's class names.

    Returns:
        The defects, in the order of `classes`. Empty if all classes are defects, since none is then overruled.
    """
    words = {name: split_words(name) for name in classes}
    has_sound_class = any(map(_is_sound, words.values()))
    defects = []
    for name, text in words.items():
        if _is_sound(text):
            continue
        if _DEFECT_PATTERN.search(text) or (has_sound_class and not _MATURITY_PATTERN.search(text)):
            defects.append(name)
    return defects if len(defects) < len(classes) else []


def split_words(name: str) -> str:
    """Return `name` in lower case, with spaces between the words of `RottenApple`, `gray_mold` or `rot2`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_\d]", " ", name).lower()


def _is_sound(text: str) -> bool:
    # 不良 ("defective") is a defect's name that contains a negation.
    is_negated = bool(_NEGATION_PATTERN.search(_DEFECT_PATTERN.sub("", text)))
    if _DEFECT_PATTERN.search(text):
        return is_negated
    return bool(_SOUND_PATTERN.search(text)) and not is_negated

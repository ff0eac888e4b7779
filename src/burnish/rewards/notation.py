"""One spelling for what LaTeX, Markdown and Unicode write in many ways."""

import re
import unicodedata

_DASHES = "\N{MINUS SIGN}\N{HYPHEN}\N{FIGURE DASH}\N{EN DASH}\N{EM DASH}"
_CHARACTERS = str.maketrans(
    _DASHES + "\N{FRACTION SLASH}\N{DIVISION SLASH}\N{IDEOGRAPHIC NUMBER ZERO}負萬億兩點",
    "-" * len(_DASHES) + "//零负万亿两点",
    "\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{SOFT HYPHEN}\N{LEFT-TO-RIGHT MARK}",
)
_SIGNED = r"\s*(-?\d+(?:,\d{3})*(?:\.\d+)?)\s*"
_TEXT_COMMAND = r"\\(?:text(?:rm|bf|it|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"
_MONEY_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<\|\w+\|>", "\n"),
        (r"\{,\}", ","),
        (r"([={$]|\\[(\[]) ?- (?=\d|\\[dt]?frac)", r"\1 -"),  # elsewhere, this may be a dash or a bullet
        (r"\\(?:left|right|displaystyle)(?![a-z])|\\!|\\(?=[$%])", ""),
        (r"\\[,;: ()\[\]]|\\q?quad|\\(?:boxed|fbox)\s*\{?|[~\t]", " "),
        (r"\\(?:approx|Rightarrow|implies|therefore)", "="),
        (r"\\(?:times|cdot)(?![a-z])|[\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}]", " * "),
        (r"\^\s*(?:\\circ|\{\\circ\})|\\degree", "°"),
        (r"(?<=\d)(?=\\(?:text|mathrm|mbox|[dt]?frac))", " "),
        (_TEXT_COMMAND, r"\1"),
        (r"\\[dt]?frac ?(\d) ?(\d)", r"\1/\2"),
        (rf"\\[dt]?frac\s*\{{{_SIGNED}\}}\s*\{{{_SIGNED}\}}", r"\1/\2"),
        (r"(?<=\d)\*\*(?=-?\d)", "^"),
        (r"\^[{(]\s*([-+]?\d+)\s*[})]", r"^\1"),
        (r"\*\*|[$€£¥₹]|\b(?:Rs\.?|USD|RMB)(?= ?\d)", ""),
        (r" {2,}", " "),
    )
]


def plain_characters(text: str) -> str:
    """Full-width forms and dashes as ASCII. Unicode's own normal form would turn 10² into 102 and 1½ into 11/2."""
    if text.isascii():
        return text
    text = re.sub(r"[⁰¹²³⁴-⁻]+", r"^{\g<0>}", text)
    text = re.sub(r"[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = re.sub(r"[①-⒛]", " ", text)  # they number the items of a list
    return unicodedata.normalize("NFKC", text).translate(_CHARACTERS)


def without_text_commands(text: str) -> str:
    return re.sub(_TEXT_COMMAND, r"\1", text)


def plain(text: str) -> str:
    """The text as the reader of numbers takes it. Any LaTeX that is left is more than a number."""
    text = re.sub(
        r"(?i)([$€£][\d.,]+)(k|m|bn?)(?![\w$])",
        lambda match: f"{match[1]} {_MONEY_SCALES[match[2].lower()]}",
        plain_characters(text),
    )
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text

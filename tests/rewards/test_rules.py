import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from fractions import Fraction

import pytest

from burnish.data.cells import CommaCell
from burnish.rewards.base import Completion, Verdict
from burnish.rewards.extraction import final_number, last_box, tagged_answer
from burnish.rewards.numbers import whole_number
from burnish.rewards.rules import MathRule, NumberRule, default_rule

NUMBER, NO_ANSWER = NumberRule(None), Verdict(0, no_answer=True)


@pytest.fixture(scope="module")
def boxed():
    with closing(MathRule(last_box, 60)) as rule:
        yield rule


def verdict(rule, text, gold, opening=""):
    return rule.score([Completion("question", text, [1], {"answer": gold}, opening)])[0]


def value_in(text):
    return (number := final_number(text)) and number.value


def short(value):
    return ascii(value)[:30]


def full_width(text):
    return "".join(chr(ord(character) + 0xFEE0) if "!" <= character <= "~" else character for character in text)


WHOLE = {
    "1,250": 1250,
    "$1250.00": 1250,
    "-$1,250": -1250,
    "$-3": -3,
    "1 250": 1250,
    r"64\,000": 64000,
    r"10{,}000": 10000,
    r"\$1,\!000": 1000,
    "007": 7,
    ".5": "1/2",
    "+4": 4,
    "\N{MINUS SIGN}3": -3,
    "\N{EN DASH}5": -5,
    "negative 5": -5,
    "2500/2": 1250,
    "1 1/2": "3/2",
    "-2 1/2 hours": "-5/2",
    "2 and 1/2": "5/2",
    "1½": "3/2",
    r"2\frac{1}{2}": "5/2",
    r"-\dfrac{1}{2}": "-1/2",
    r"\frac34": "3/4",
    "2^10": 1024,
    "2^{-2}": "1/4",
    "10²": 100,
    "1.2E+03": 1200,
    r"1.6\times10^{-19}": "16e-20",
    "3 x 10^8 m/s": 3 * 10**8,
    "1.5 million": 1500000,
    "$2.5M": 2500000,
    "2 hundred thousand": 200000,
    "3 dozen": 36,
    "12 m^2": 12,
    "12 cm³": 12,
    r"12\text{ m}^2": 12,
    "5 m2": 5,
    "12kg": 12,
    "18 eggs": 18,
    r"90^\circ": 90,
    "4th": 4,
    "负5": -5,
    full_width("-5"): -5,
    full_width("72"): 72,
    full_width("1,250"): 1250,
    "3万": 30000,
    r"3\text{亿}": 3 * 10**8,
    "1.5万元": 15000,
    "1亿2000万": 120000000,
    "3万5千": 35000,
    "两万五": 25000,
    "一百零五": 105,
    "十二": 12,
    "七": 7,
    "三个": 3,
    "三点一四": "3.14",
    "3分之2": "2/3",
    "负三分之二": "-2/3",
    "一又二分之一": "3/2",
    "5千克": 5,
    "零下5度": -5,
    "负 5": -5,
    "$- 5$": -5,
    r"\frac{1,000}{3}": "1000/3",
    "5\N{ZERO WIDTH SPACE}000": 5000,
}
NOT_ONE_NUMBER = [
    *("3:30", "3:30 pm", "2 hours 30 minutes", "2 hours and 30 minutes", "3点30分", "3小时20分钟", "5'11"),
    *("2-Jan", "Jan 2", "March 3, 2021", "1/2/2026", "2026-01-02", "2026年1月2日", "1.2.3"),
    *("2,5", "1.250,50", "0,500", "1,2,3", "12 34", "(1, 2)", "3-5", "3到5", "1 3/2", "1/0", "9^9^9", "9^99999"),
    *("16 - 3", "2 * 3", "2x3", "2 + x", "x - 2", "x^2", "2x", "n/2", "5k", "10 minus 3", "3 out of 4", "1011_2"),
    *(r"\sqrt{2}", r"\sqrt2", "√2", "根号2", r"2\pi", "2π", r"\frac{x}{2}", r"\frac{1}{x}", r"2^{n+1}", "(1/2)^2"),
    *(r"0.\overline{3}", r"\pm 2", "x > 5", "2 thirds", "5 squared", "3 and a half", "1/2 million", "3万多", "两年半"),
    *("5 to 7", "5 or 7", "1 in 1,000", "5 R 2", "-(5)", "|-5|", "f(2)", "0.33...", "1.5M", "5 bn", "正负5", "5或7"),
    *("16 eggs - 3 eggs", "3万+5", "16个-3个"),
    "9" * 5000,
]


@pytest.mark.parametrize(("text", "value"), WHOLE.items(), ids=short)
def test_a_number_is_read_whole_as_a_gold_answer_and_in_a_completion(text, value):
    assert whole_number(text).value == Fraction(value)
    for frame in ("From 3 and 4 we get {}.", "#### {}\nThat took 3 steps.", "So \\boxed{{{}}}", "3加4。答案是{}。"):
        assert value_in(frame.format(text)) == Fraction(value)


@pytest.mark.parametrize("text", NOT_ONE_NUMBER, ids=short)
def test_no_part_of_a_longer_expression_is_a_number(text):
    assert NUMBER.unreadable_gold({"answer": text})
    assert value_in(f"From 7 we get {text}.") is None
    assert value_in(f"#### {text}") is None


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("#### Step 2\nSo it is 7.", 7),
        ("#### 1. Add them\nSo it is 7.", 7),
        ("First 7, then 9.", 9),
        ("On day 3, 12 remain", 12),
        ("48+24 = <<48+24=72>>72", 72),
        ("The answer is **72**!", 72),
        ("It is *72*", 72),
        ("Total:\n- 72 eggs", 72),
        ("x = - 3", -3),
        ("It is - 3", None),
        (r"\(x \approx 5\)", 5),
        ("twelve (12)", 12),
        ('{"answer": 5}', 5),
        ("$5/hour", 5),
        ("a 5-year-old", 5),
        ("5 kg of CO2", 5),
        ("<answer>5</answer><|reserved_3|>", 5),
        ("一共有72个三角形。这是一个十分简单的问题。", 72),
        ("<think>It is 5", None),
        ("<think>5</think>I cannot say.", None),
        ("", None),
    ],
    ids=short,
)
def test_the_final_number_in_prose(text, value):
    assert value_in(text) == value


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("#### 1,250", "so 5 + 5\n#### 1,250", 1),
        ("18", "She makes 9 * 2 = 18\nA: 18", 1),
        ("18", "9 * 2 = 18, so the answer is 18.", 1),
        ("0.00001", 1e-05, 1),
        ("It is 0", [0], 1),
        ("-1250", 1250, 0),
        ("0.333333", "1/3", 1),
        ("1/3", 1 / 3, 1),
        ("0.33", "1/3", 0),
        ("1234.567", "1234.568", 0),
        ("1/1000000", "1/1000001", 0),
        ("100000001", 100000000, 0),
        ("50%", 50, 1),
        ("0.5", "50%", 1),
        ("百分之五十", "50%", 1),
        ("0.5%", "50%", 0),
        ("12", "12 cm", 1),
        ("12 centimetres", "12 cm", 1),
        ("12 square meters", "12 m^2", 1),
        ("60 miles per hour", "60 mph", 1),
        ("12 km", "12 cm", 0),
        ("12 m", "12 m^2", 0),
        ("5 cents", "$5.00", 0),
        ("1200000", CommaCell("1.200.000"), 1),
        ("1.25", CommaCell("1,25"), 1),
        ("1.25", CommaCell("1.25"), 1),
        ("-1250.5", CommaCell("-1.250,50 €"), 1),
    ],
    ids=short,
)
def test_number(text, gold, expected):
    assert verdict(NUMBER, text, gold) == Verdict(expected)


def test_a_marker_and_missing_answers():
    verdicts = [verdict(NumberRule("A:"), text, 5) for text in ("A: 5 of 7", "A: 6", "It is 5", "A: 5:30")]
    assert verdicts == [Verdict(1), Verdict(0), Verdict(0, no_answer=True), Verdict(0, no_answer=True)]


def in_chinese(number):
    if number < 10:
        return "零一二三四五六七八九"[number]
    size, name = next(
        pair for pair in zip((10**8, 10**4, 1000, 100, 10), "亿万千百十", strict=True) if number >= pair[0]
    )
    rest = number % size
    return in_chinese(number // size) + name + ("零" * (rest < size // 10) + in_chinese(rest) if rest else "")


def spellings(draws):
    """Texts with their values."""
    n, bottom = draws.randrange(1, 10 ** draws.randint(1, 11)), draws.randint(2, 99)
    top, power = draws.randrange(1, bottom), draws.randint(1, 9)
    return [
        *((text, n) for text in (str(n), f"{n:,}", f"{n:,}".replace(",", r"\,"), full_width(f"{n:,}"), in_chinese(n))),
        (f"{n:,}.{top:02}", n + Fraction(top, 100)),
        (f"{n} {top}/{bottom}", n + Fraction(top, bottom)),
        (rf"\frac{{{n}}}{{{bottom}}}", Fraction(n, bottom)),
        (f"{in_chinese(bottom)}分之{in_chinese(top)}", Fraction(top, bottom)),
        (f"{bottom}^{power}", bottom**power),
        (rf"{top} \times 10^{{-{power}}}", Fraction(top, 10**power)),
        (f"{top}.5 billion", top * 10**9 + 5 * 10**8),
        (f"{top}万", top * 10**4),
    ]


def test_every_spelling_of_a_number_has_its_value():
    draws = random.Random(0)
    for text, value in (pair for _ in range(100) for pair in spellings(draws)):
        sign = draws.choice(["", "", "-", "\N{MINUS SIGN}", "负"])
        expected = -value if sign else value
        assert whole_number(sign + text).value == value_in(f"Of 3, that leaves {sign}{text}.") == expected, text


def test_two_numbers_joined_by_an_operation_never_earn_a_reward():
    draws = random.Random(1)
    joints = [":", "-", " - ", "+", " + ", "*", r" \cdot ", " ÷ ", "_", " plus ", " or ", " to ", "到", "\N{EN DASH}"]
    for _ in range(1000):
        (first, one), (second, other) = draws.choice(spellings(draws)), draws.choice(spellings(draws))
        text = first + draws.choice(joints) + second
        assert NUMBER.unreadable_gold({"answer": text}), text
        for completion in (f"It is {text}.", f"#### {text}", rf"\boxed{{{text}}}"):
            assert verdict(NUMBER, completion, draws.choice([str(one), str(other)])) == NO_ANSWER, completion


def test_a_number_earns_no_reward_against_a_piece_of_its_own_text(boxed):
    draws, tried = random.Random(3), 0
    for text, value in (pair for _ in range(60) for pair in spellings(draws)):
        start = draws.randrange(len(text))
        for piece in (text[start:], text[:start], text[start : draws.randint(start, len(text))]):
            if (part := whole_number(piece)) and abs(part.value - value) > value / 10**5:
                tried += 1
                assert verdict(NUMBER, f"It is {text}.", piece).value == 0, (text, piece)
                assert verdict(boxed, rf"\boxed{{{text}}}", piece).value == 0, (text, piece)
                assert verdict(NUMBER, f"It is {piece}.", text).value == 0, (text, piece)
    assert tried > 500


def test_no_text_makes_a_rule_raise(boxed):
    draws = random.Random(2)
    pieces = [
        *"0123.,-/^ %e$(){}\\\n万十百零点两负²½",
        "分之",
        r"\frac",
        r"\text{",
        r"\boxed",
        "m",
        "sq ",
        " million",
        "####",
    ]
    for _ in range(3000):
        text = "".join(draws.choices(pieces, k=draws.randint(1, 9)))
        assert verdict(NUMBER, text, 1).value in (0, 1)
        if text.strip() and not boxed.unreadable_gold({"answer": text}) and last_box(rf"\boxed{{{text}}}") == text:
            assert "####" in text or verdict(boxed, rf"\boxed{{{text}}}", text).value == 1, text


@pytest.mark.parametrize(
    ("gold", "reason"),
    [
        ("2-Jan", "date"),
        ("Mar-04", "date"),
        ("(12)", "parentheses"),
        ("($1,200)", "parentheses"),
        ("#DIV/0!", "error"),
        (CommaCell("1.200"), "semicolons"),
        (CommaCell("-1,200 €"), "semicolons"),
        (r"So x is \boxed{1} or \boxed{2}.", "several"),
    ],
)
def test_a_gold_answer_that_no_rule_can_read(boxed, gold, reason):
    for rule in (NUMBER, boxed):
        assert reason in rule.unreadable_gold({"answer": gold})
        assert reason in verdict(rule, r"\boxed{2}", gold).error


def test_a_solution_with_no_marked_answer_is_unreadable(boxed):
    for rule in (NUMBER, boxed):
        assert rule.unreadable_gold({"answer": "Six times 7 is 42. We check it by adding 7 six times."})
    assert NUMBER.unreadable_gold({"answer": "x = 1\ny = 2"})
    assert boxed.unreadable_gold({"answer": "St. Louis"}) is None


def test_the_default_rule():
    assert default_rule([1, "1 1/2", "3万", "2-Jan"]) == "number"
    assert default_rule([1, r"\pi"]) == default_rule([1, "3:30"]) == "boxed"
    assert default_rule([None, " "]) is None
    for odd in ("3:30", "unknown", "2,5", r"\pi", "#N/A"):
        assert default_rule([*range(5), odd]) == default_rule([*range(90), *[odd] * 10]) == "number"
    assert default_rule([*range(80), *[r"\pi"] * 20]) == "boxed"


@pytest.mark.parametrize(
    "piece",
    ["1", "1 ", ",000", " 000", "1/", "1万", "十", " ", "\n", " km per", "{", r"\frac{1", r"\text{", r"\boxed", "$1"],
)
def test_a_completion_that_repeats_itself_is_judged(boxed, piece):
    text = f"1{piece * (40_000 // len(piece))}x"
    assert verdict(NUMBER, f"#### {text}", 7).value == verdict(NUMBER, text, 7).value == 0
    assert verdict(boxed, rf"\boxed{{{text}}}", 7).value == 0


SAME = [
    (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}"),
    ("(x+1)^2", r"So we get \boxed{x^2+2x+1}."),
    (r"\{1, 2\}", r"\{2, 1\}"),
    (r"1 \text{ and } 2", "2, 1"),
    ("x = 5", 5),
    (r"x = 12 \text{ cm}", 12),
    (r"1\,000", 1000),
    (r"x = 1\,000", 1000),
    ("1.414214", r"\sqrt{2}"),
    (r"\frac{1}{3^{40}}", "3^{-40}"),
    (r"12 \text{ cm}", 12),
    (r"5 \text{ apples}", "5 apple"),
    (r"2\sqrt{3}\,\text{cm}^2", r"\sqrt{12}"),
    (r"30^\circ", 30),
    (r"50\%", r"\frac{1}{2}"),
    (r"3\text{万}", 30000),
    (r"\text{北京}", "北京"),
    (r"\text{Paris}", "paris"),
    (r"\textbf{(B)}", "B"),
    (r"3:30 \text{ PM}", "3:30 pm"),
    ("2:4", "1:2"),
    ("yx", "xy"),
    (r"2\sin x \cos x", r"\sin(2x)"),
    ("1+2i", "2i+1"),
    (r"\left[0, \infty\right)", r"[0,\infty)"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{bmatrix} \frac12 \\ 2 \end{bmatrix}"),
]
DIFFERENT = [
    ("x+2", "x+1"),
    (r"\frac{1}{3^{41}}", r"\frac{1}{3^{40}}"),
    (r"9.1\times10^{-31}", r"1.6\times10^{-19}"),
    (r"(1, 0.0000001)", r"(1, 0.0000002)"),
    (r"\frac{\pi}{10^{30}}", 0),
    ("3:10", "9:30"),
    (r"3:30 \text{ am}", r"3:30 \text{ pm}"),
    ("2026-01-02", "2026-02-01"),
    (r"12 \text{ km}", r"12 \text{ cm}"),
    (r"\sqrt{2} \text{ km}", r"\sqrt{2} \text{ cm}"),
    (r"5 \text{ million}", 5),
    (r"\pi \text{ million}", r"\pi"),
    (r"5 \text{ or more}", 5),
    (r"5 \text{ squared}", 5),
    (r"5 \text{ apples and 3 pears}", 5),
    (r"\text{not } 5", 5),
    (r"3\text{万}", r"3\text{亿}"),
    ("2m", 2),
    ("2ab", 2),
    ("2 3", 5),
    ("2 3", 6),
    ("1011_2", "1011_3"),
    ("silent", "listen"),
    ("on", "no"),
    ("BAC", "ABC"),
    ("3-5", "4-6"),
    ("京北", "北京"),
    (r"@ $5$ @", 5),
    (r"5 \oops", 5),
    ("5)", 5),
]


@pytest.mark.parametrize(
    ("answer", "gold", "expected"), [(*pair, 1) for pair in SAME] + [(*pair, 0) for pair in DIFFERENT], ids=short
)
def test_boxed(boxed, answer, gold, expected):
    assert verdict(boxed, rf"So it is \boxed{{{answer}}}.", gold) == Verdict(expected)


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (r"\boxed{3} no, \boxed{72}", "72"),
        (r"\boxed {7}", "7"),
        (r"$\boxed 7$ it is", "7"),
        (r"So \boxed 7.5. Done", "7.5"),
        (r"<think>\boxed{3}</think>\boxed{7}", "7"),
        (r"<think>\boxed{7}", None),
        (r"\boxed{72} no, \boxed{3", None),
        (r"\boxed{}", None),
        ("72", None),
    ],
)
def test_the_last_box(text, content):
    assert last_box(text) == content


def test_a_tag_that_the_prompt_opened_counts(boxed):
    assert verdict(boxed, r"\boxed{7}", 7, "<think>") == Verdict(0, no_answer=True)
    rule, text = MathRule(tagged_answer, 5), "hm</think><answer>7</answer>"
    assert [verdict(rule, text, 7, opening).value for opening in ("<think>", "")] == [1, 0]


def test_think_answer():
    right = "<think>3 + 4</think>\n<answer> 7 </answer>"
    wrong = [right.replace("7", "8"), f"{right} Done", right * 2, "<answer>7</answer>", "</think><think>" + right[20:]]
    assert [verdict(MathRule(tagged_answer, 5), text, 7).value for text in (right, *wrong)] == [1, 0, 0, 0, 0, 0]


def roots():
    with closing(MathRule(last_box, 60)) as rule:
        return verdict(rule, r"\boxed{\sqrt{4}}", 2)


def test_equivalence_works_in_a_subprocess():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert processes.submit(roots).result() == Verdict(1)


def test_an_answer_that_cannot_be_verified_in_time_scores_0_and_is_marked_in_any_thread():
    batch = [Completion("q", text, [], {"answer": 4}) for text in (r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\sqrt{16}}")]
    with closing(MathRule(last_box, 2)) as rule, ThreadPoolExecutor() as threads:
        assert threads.submit(rule.score, batch).result() == [Verdict(0, timed_out=True), Verdict(1)]
        rule.stops_at_timeout = True
        slow, untried = rule.score(batch)
    assert slow == Verdict(0, timed_out=True) and untried.timed_out and untried.value is None

"""The reward `math` agrees with a careful person, and never raises."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.rewards.built_in.maths.score import math
from strop.rewards.built_in.maths.styles import restyled

SAME = [
    (r"x=\pm 3", r"x = \pm 3"),
    (r"x=\pm 3", r"x = 3 \text{ or } x = -3"),
    (r"x=\pm 3", "-3, 3"),
    ("(x,y)=(2,3)", "(x, y) = (2, 3)"),
    ("(x,y)=(2,3)", r"\left(2, \frac{6}{2}\right)"),
    ("6.2e18", r"6.2 \times 10^{18}"),
    ("1.325e-27", r"13.25 \cdot 10^{-28} \mathrm{~kg} \cdot \mathrm{m} / \mathrm{s}"),
    ("3e8", "3\u00d710⁸ m/s"),
    ("7/2", "3 1/2"),
    ("7/2", r"3\tfrac12"),
    ("-7/2", r"-3\frac{1}{2}"),
    ("6", "2(3)"),
    ("1", r"(2)\frac{1}{2}"),
    ("1", r"\frac{4}{2}(0.5)"),
    ("3", r"\log_2(8)"),
    ("1000", r"1\,000"),
    ("1000", "1 000"),
    (r"10,\!080", "10080"),
    ("1500000", r"1.5 \text{ million people}"),
    ("025", "25"),
    ("(3, 4]", "{(3,4]}"),
    (r"\frac{1}{3}", r"0.\overline{3}"),
    (r"\frac{1}{3}", r"\frac{2}{6} \approx 0.33"),
    (r"\frac{3}{4}", "3:4"),
    ("-1./3", r"-\frac{1}{3}"),
    ("x<4", "-x>-4"),
    ("x<4", r"(-\infty, 4)"),
    ("(1, 2]", r"2 \ge x > 1"),
    (r"(-\infty, 2) \cup (3, \infty)", r"x < 2 \text{ or } x > 3"),
    (r"(0,9) \cup (9,36)", r"(9, 36) \cup (0, 9)"),
    (r"x \in [-2,7]", "[-2, 7]"),
    ("x + y < 1", "2 > 2y + 2x"),
    ("y = 2x + 3", "4x - 2y + 6 = 0"),
    ("x=1, y=2", "y=2, x=1"),
    ("5", "x = 2 + 3 = 5"),
    ("E_{1}+E_{2}", "E_{2}+E_{1}"),
    (r"\frac{1}{m} t", "t/m"),
    ("2m", "2 m"),
    ("xy", "yx"),
    (r"\frac{1-i}{2}", r"\frac{1}{1+i}"),
    ("2i", r"2\mathrm{i}"),
    ("52_8", "52_{8}"),
    (r"\begin{pmatrix} 1/5 \\ 2 \end{pmatrix}", r"\begin{bmatrix} 0.2 \\ 2 \end{bmatrix}"),
    ("Yes", r"\text{yes}"),
    ("C", r"\text{C}"),
    (r"\text{(C)}", r"\textbf{C}"),
    (r"5 \text{ km}", "5"),
    (r"5 \text{ km}", "5 kilometres"),
    ("5", "5 m"),
    (r"864 \mbox{ inches}^2", "864 square inches"),
    (r"60 \text{ mph}", "60 miles per hour"),
    (r"90^\circ", "90 degrees"),
    ("20", r"20^\circ\text{C}"),
    (r"\$18.90", "18.9 dollars"),
    ("18", r"\$18 per day"),
    (r"40\%", "40 percent"),
    ("4:30", r"04:30 \text{ p.m.}"),
]
DIFFERENT = [
    (r"5 \text{ km}", r"5 \text{ cm}"),
    (r"5 \text{ km}", "5 m"),
    (r"5 \text{ km}", r"5 \text{ km/h}"),
    (r"15\mbox{ cm}^2", r"15 \text{ cm}^3"),
    (r"30^\circ", r"30 \text{ radians}"),
    (r"\$5", "5 cents"),
    (r"40\%", "40"),
    (r"40\%", "0.4"),
    ("3", r"3 \text{ tenths}"),
    ("4:30", "2:15"),
    (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}"),
    ("31/2", "3 1/2"),
    ("5", "2(3)"),
    ("5", "2 3"),
    ("6", "2 3"),
    ("7", "5, 7"),
    ("7", r"5 \text{ or } 7"),
    ("5", r"5 \text{ or seven}"),
    ("7", "x = 5 = 7"),
    ("7", "5 = 7"),
    ("3", r"\pm 3"),
    ("1,-2", "1, -2, 3"),
    ("1,-2", "1"),
    ("x=1, y=2", "x=2, y=1"),
    ("x=1", "y=1"),
    ("x<4", r"x \le 4"),
    ("x<4", "-x<-4"),
    ("x<4", "y<4"),
    ("x + y < 1", "x + y > 1"),
    ("2x + z = 1", "1"),
    ("(0, 10^{-30})", "(0, 10^{-31})"),
    ("52_8", "52_9"),
    ("3R^2", "3r^2"),
    (r"\frac{1}{m} t", r"\frac{1}{m}"),
    ("2 xy", "2"),
    ("2", r"2\mathrm{i}"),
    ("2", r"2 \text{ pi}"),
    (r"\frac{dx}{dt} = kx", r"3\frac{dx}{dt} = kx"),
    (r"\text{Navin}", "Nivan"),
    (r"\frac{1}{0}", r"\frac{2}{0}"),
]
UNMARKED = [
    (r"It is $\frac{3}{8}$.", "3/8", "8"),
    ("The roots are 5 and 7", "7, 5", "7"),
    ("Either 5 apples or 7 apples", "5 apples or 7 apples", "7"),
    ("So x = 2 or x = 9.", "2, 9", "9"),
    ("On day 3, 18 eggs are left.", "18", "3"),
    (r"We get $9 \times 2 = \mathbf{18}$.", "18", "2"),
    ("It takes 3 1/2 hours.", "3.5", "1/2"),
    (r"The side is $2\sqrt{3}$.", r"\sqrt{12}", "3"),
    ("About 6.2 \u00d7 10^18 of them.", "6.2e18", "1e18"),
    ("The area is 25 cm^2.", "25", "2"),
    ("It is 5 cm long.", "5", "5 km"),
    ("It cost $18 million.", "18000000", "18"),
    ("She arrives at 4:30.", "4:30", "30"),
    ("<result>1035</result>", "1035", "35"),
    ("**Step 3** - 18", "18", "-18"),
]


def score(gold, answer, **options):
    return math(rf"\boxed{{{answer}}}", gold, **options)["score"]


@pytest.mark.parametrize(("gold", "answer"), SAME)
def test_another_way_to_write_the_value_passes(gold, answer):
    assert score(gold, answer) == 1


@pytest.mark.parametrize(("gold", "answer"), DIFFERENT)
def test_another_value_or_several_fail(gold, answer):
    assert score(gold, answer) == 0


@pytest.mark.parametrize(("reply", "right", "wrong"), UNMARKED)
def test_an_unmarked_answer_is_the_whole_of_the_last_number(reply, right, wrong):
    assert (math(reply, right)["score"], math(reply, wrong)["score"]) == (1, 0)


@pytest.mark.parametrize(
    "reply", ["What is 6 + 2?", "It is x^2", r"So $\frac{x}{2}$", "x < 2", "f(2)", "2x", r"2 \cdot y", "1-2", "2^n"]
)
def test_a_piece_of_a_formula_is_no_answer(reply):
    assert math(reply, ["2", "8"]) == {"score": 0, "answer": ""}


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("So she makes $1,080.00.", "She sells 9 * 120 = <<9*120=1080>>1080\n#### 1,080"),
        ("#### 18\n" + "More talk about 7 things. " * 100, 18),
        ("\\boxed{\\frac{1}{2}} for 3 reasons", "0.5"),
        ("\\boxed{2\\sqrt{2}}", "\\sqrt{8}"),
        ("\\boxed{x^2 - 1}", "(x-1)(x+1)"),
        ("\\boxed{\\{2, 1\\}}", "\\{1,2\\}"),
        ("<answer>18 dollars</answer>", "18"),
        ("It is -3", ["3", "-3"]),
        ("#### Step 2: add\nSo it is 18", "18"),
        ("#### Final Answer\n18", "18"),
        ("\\boxed{5} or was it \\boxed{7", "5"),
    ],
)
def test_math_accepts_the_same_answer_in_other_words(reply, gold):
    assert math(reply, gold)["score"] == 1


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("\\boxed{0.333333}", "\\frac{1}{3}"),
        ("\\boxed{3.1415926536}", "\\pi"),
        ("\\boxed{\\frac{1}{2^{99}}}", "\\frac{1}{2^{98}}"),
        ("\\boxed{0.0000001}", "0.0000002"),
        ("12345678901234567891", "12345678901234567890"),
        ("\\boxed{9\\%}", "9"),
        ("\\boxed{(2, 1)}", "(1, 2)"),
        ("\\boxed{[0, 1)}", "[0, 1]"),
        ("#### 18 or 19", "18"),
        ("#### 18 million", "18"),
        ("\\boxed{18} no, \\boxed{19}", "18"),
        ("It is -18", "18"),
        ("\\boxed{5 km}", "5 cm"),
        ("", "0"),
    ],
)
def test_math_never_passes_a_different_answer(reply, gold):
    assert math(reply, gold)["score"] == 0


@pytest.mark.parametrize("reply", [r"\fbox{\frac{3}{8}} of 5", r"\boxed {\frac{3}{8}} of 5"])
def test_every_kind_of_box_marks_an_answer(reply):
    assert math(reply, r"\frac{3}{8}")["score"] == 1


def test_gold_values_as_tables_store_them():
    assert score(0.00001, "10^{-5}") == score(float(np.float32(0.1)), "0.1") == score(18.0, "18") == 1
    assert score(0.1000000015, "0.1") == 0
    assert score(r"\boxed{['45%', 'half']}", r"45\%") == score(r"\boxed{['45%', 'half']}", "Half") == 1


def test_lenient_grading_ignores_a_percent_sign_and_joins_boxes():
    assert [score(r"40\%", answer, lenient=True) for answer in ("40", "0.4", "40 cm")] == [1, 0, 0]
    roots = r"First \boxed{1} was wrong. The roots are $\boxed{2}$ and $\boxed{9}$."
    assert [math(roots, gold, lenient=True)["score"] for gold in ("9, 2", "9", roots)] == [1, 0, 1]
    assert [math(roots, gold)["score"] for gold in ("9, 2", "9")] == [0, 1]


def ways_to_write(value):
    sign, size = "-" if value < 0 else "", abs(value)
    whole, rest = divmod(size, 1)
    thousandths = int(size * 1000)
    return [
        f"{sign}{size}",
        rf"{sign}\dfrac{{{2 * size.numerator}}}{{{2 * size.denominator}}}",
        f"{sign}{thousandths // 1000:,}.{thousandths % 1000:03}",
        f"{sign}{thousandths}e-3",
        rf"{sign}{thousandths} \times 10^{{-3}}",
        rf"x = {sign}{whole} \frac{{{rest.numerator}}}{{{rest.denominator}}}",
        rf"{sign}{size} \text{{ cm}}",
    ]


@settings(max_examples=60)
@given(st.integers(-(10**9), 10**9), st.integers(0, 6), st.integers(0, 6), st.sampled_from([1, -1, 1000]))
def test_restyling_a_number_keeps_its_score_and_changing_it_loses_it(thousandths, first, second, change):
    gold = ways_to_write(Fraction(thousandths, 1000))[first]
    assert score(gold, ways_to_write(Fraction(thousandths, 1000))[second]) == 1
    assert score(gold, ways_to_write(Fraction(thousandths + change, 1000))[second]) == 0


TERMS = ["x", "y^2", r"\sqrt{2}", r"\pi", "E_{1}", r"\frac{a}{b}", r"\sin(t)", "e^{-t}", "i", "m", "M"]


@settings(max_examples=25)
@given(st.dictionaries(st.sampled_from(TERMS), st.integers(2, 99), min_size=2, max_size=3))
def test_restyling_a_sum_keeps_its_score_and_changing_it_loses_it(coefficients):
    gold = "+".join(f"{coefficient} {term}" for term, coefficient in coefficients.items())
    styles = restyled(gold)
    assert len(styles) >= 2
    for answer in styles:
        assert (score(gold, answer), score(gold, f"1{answer}")) == (1, 0), answer


PIECES = r"""1 0 2.5 x e E i = < \le , ( ) [ ] { } \{ \} ^ _ / : % ! | - \pm \frac \sqrt \text{ \infty \cup \in \log
    \begin{pmatrix} \end{pmatrix} \\ & or cm million \overline{3} . $ ² é""".split()  # noqa: SIM905
odd_text = st.lists(st.sampled_from([*PIECES, " "]), max_size=7).map("".join)


@settings(max_examples=150)
@given(odd_text, odd_text | st.sampled_from([gold for gold, _ in SAME]), st.booleans())
def test_no_answer_makes_it_raise(answer, gold, lenient):
    for reply in (answer, f"<answer>{answer}</answer>"):
        assert math(reply, gold, lenient)["score"] in (0, 1)


@pytest.mark.parametrize("answer", ["9" * 5000, "0." + "3" * 5000, "(" * 400 + "2" + ")" * 399, "1e99999999x", "\0"])
def test_nor_does_a_huge_one(answer):
    assert score("7", answer) == math(answer, "7")["score"] == 0

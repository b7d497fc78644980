"""Parsing formulas, and what a site accepts as their typed terms."""

import msgspec
import pytest

from hedgerow.errors import ProtocolError, SettingError
from hedgerow.federation.messages import decode, encode
from hedgerow.models.formula.syntax import parse
from hedgerow.models.formula.terms import Formula


def terms(text):
    formula = parse(text).formula.over(["a", "b", "c"])
    return " ".join(map(formula.name_of, formula.terms))


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("a^2", "a"),
        ("(a + b + c)^2 - a:c", "a b c a:b b:c"),
        ("b:a + a + a:b", "a b:a"),
        ("(a + b)/c", "a b a:b:c"),
        ("a + c %in% a * b", "a b a:c a:c:b"),
        ("(. - b)^2", "a c a:c"),
        ("b:.", "b b:a b:c"),
        ("-1 + a - b", "a"),
        ("`my col` + I(a^2/-3) + A.b", "my col I(a^2/-3) A.b"),
    ],
)
def test_terms_expand_as_in_r(right, expected):
    assert terms(f"y ~ {right}") == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [("x^2", 9), ("-x^2", -9), ("x^-1*6", 2), ("x*2^3^0", 6), ("x - 1 - 1", 1), ("x**2/1e-1", 90)],
)
def test_arithmetic_reads_as_in_r(text, value):
    (variable,) = parse(f"y ~ I({text})").formula.variables
    assert variable.of.evaluate(lambda _: 3.0) == pytest.approx(value)


def test_the_formula_names_roles():
    roles = parse("Surv(a, b, c) ~ x + offset(log(t))").roles
    assert roles == {"entry": "a", "label": "b", "event": "c", "offset": "t"}
    assert parse("~ x").roles == {}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "missing"),
        ("a + b", "one ~"),
        ("y ~ a ~ b", "cannot be used"),
        ("y ~ a +", "cannot be used"),
        ("y ~ (a", "cannot be used"),
        ("y ~ a b", "cannot be used"),
        ("y ~ 0", "no terms"),
        ("y ~ 2 * a", "inside I"),
        ("y ~ np.log(a)", "no function 'np.log'"),
        ("y ~ {a + 1}", "not R's notation"),
        ("y ~ a[0]", "not R's notation"),
        ("y ~ a + (1 | site)", "random-intercept"),
        ("y ~ a + strata(site)", "stratify"),
        ("y ~ I(a > 65)", "derive"),
        ("y ~ bs(a, df=2)", "df in"),
        ("y ~ bs(a, df=5, knots=1)", "df or"),
        ("y ~ bs(a, dof=5)", "arguments of bs"),
        ("y ~ ns(a, knots=c(1, 1))", "must differ"),
        ("y ~ I(1/0 * a)", "cannot be used"),
        ("y ~ I(3)", "no column"),
        ("y ~ offset(a * b)", "one column"),
        ("y ~ offset(log(a * 1e17))", "one column"),
        ("exp(y) ~ a", "greatest value"),
        ("y ~ .^2 - a:b", "Only columns"),
        ("y ~ a:b:c:d:e:f:g", "up to 6"),
        ("y ~ (" + "+".join("abcdefghijklmnopqrst") + ")^6", "500 columns"),
        ("y ~ " + "log(" * 900 + "a" + ")" * 900, "nested"),
        # Each of these differs from a harmless term by a bump, a kink or a step at a chosen value.
        ("y ~ I(a + 1/(a - 60))", "can be added"),
        ("y ~ I(1/(a - 63.2))", "one digit"),
        ("y ~ log(87.5 - a)", "one digit"),
        ("y ~ sqrt((a - 60)^2)", "one digit"),
        ("y ~ sqrt(log(a/63.2)^2)", "one digit"),
        ("y ~ exp(-(a - 63)^2)", "multiple of one column"),
        ("y ~ I(a^50)", "power must"),
        ("y ~ bs(I(a * 1.001), knots=60)", "of a column"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_formulas_are_refused_with_the_cause(text, words):
    with pytest.raises(SettingError, match=words):
        parse(text)


def test_nothing_is_evaluated(tmp_path):
    mark = tmp_path / "mark"
    for call in (f"open('{mark}', 'w')", f"I(open('{mark}', 'w'))", f"{{open('{mark}', 'w')}}"):
        with pytest.raises(SettingError):
            parse(f"y ~ {call}")
    assert not mark.exists()


@pytest.mark.parametrize(
    ("old", "new"), [('"^"', '"eval"'), ("2.0", "50.0"), ('"^"', '"log"'), ("[[0]]", "[[7]]")]
)
def test_a_site_checks_the_typed_terms_itself(old, new):
    text = msgspec.json.encode(parse("y ~ I(a^2)").formula).decode()
    assert decode(encode(msgspec.json.decode(text)), Formula).columns == ["a"]
    with pytest.raises(ProtocolError):
        decode(encode(msgspec.json.decode(text.replace(old, new))), Formula)

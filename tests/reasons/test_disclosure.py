"""What reasons need from a partner, and what they tell of it."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import hedgerow as hr
from hedgerow.models.vertical import reasons
from hedgerow.mpc.preprocessing import Preprocessing
from tests.reasons.lending import CONSENT, GROUPS, TELCO, customers, sites, tables
from tests.vertical.parties import looks_uniform

FRAME = customers(1500)
COMMON = FRAME[FRAME.id % 5 > 0]
TREES = {"max_depth": 3, "max_bins": 16, "learning_rate": 0.4}


@pytest.fixture(scope="module")
def regression():
    return hr.LogisticRegression().fit(sites(FRAME), "y")


@pytest.fixture(scope="module")
def sealed():
    return hr.BoostingClassifier(10, **TREES).fit(sites(FRAME), "y")


@pytest.mark.parametrize("kind", ["regression", "sealed"])
@pytest.mark.slow
def test_reasons_need_consent_and_count_twice(kind, request):
    model, rows = request.getfixturevalue(kind), COMMON[:3]
    unwilling = sites(rows, policy={"telco": replace(CONSENT, allow_reasons=False)})
    with pytest.raises(hr.PolicyError, match="allow_reasons = true"):
        hr.explain(model, unwilling)
    willing = sites(rows, policy={"telco": replace(CONSENT, max_scores_per_person=3)})
    hr.explain(model, willing)
    with pytest.raises(hr.PolicyError, match="max_scores_per_person = 4"):
        hr.explain(model, willing)
    model.predict(willing)


def test_a_partner_of_few_columns_cannot_hide_behind_another():
    by_site = tables(FRAME, 3)
    by_site["shop"] = by_site["shop"][["id", "basket"]]
    model = hr.LogisticRegression().fit(hr.simulate(by_site, id="id"), "y")
    guarded = hr.simulate(by_site, id="id", policy=CONSENT)
    hr.predict(model, guarded)
    with pytest.raises(hr.PolicyError, match=r"(?s)'shop'.*so few columns"):
        hr.explain(model, guarded)


def test_too_many_nodes_sizes_for_the_partners_rows_are_refused(sealed):
    part = sealed.model_.parts["telco"]
    with (
        patch.dict(sealed.model_.parts, telco=replace(part, training_bits=100)),
        pytest.raises(hr.PolicyError, match="sizes of a sealed model's nodes"),
    ):
        hr.explain(sealed, sites(COMMON[:3], policy={"telco": CONSENT}))


def test_a_study_needs_several_columns_in_each_group():
    for groups in ({"bills": ["late", "spend"]}, {"a": TELCO[:3], "b": TELCO[2:]}, {"": TELCO}, 3):
        with pytest.raises(hr.SettingError, match=r"\[reasons\]"):
            hr.Study(reasons=groups)


def test_a_group_cannot_be_padded_with_copies_or_constants():
    by_site = tables(FRAME)
    by_site["telco"] = by_site["telco"].eval("twice = 2 * calls").assign(same=1)
    model = hr.LogisticRegression(C=1).fit(hr.simulate(by_site, id="id"), "y")
    groups = {"padded": ["calls", "twice", "same"], "bills": GROUPS["bills"]}
    studied = hr.simulate(by_site, id="id", study={"telco": hr.Study(id="id", reasons=groups)})
    assert hr.explain(model, studied).names[2:] == ("telco + telco.padded", "telco.bills")


@pytest.mark.slow
def test_with_several_classes_a_group_needs_two_columns_for_each():
    """Three classes' contributions would be three equations in three columns."""
    frame = customers(1500, label="classes")
    model = hr.BoostingClassifier(4, protocol="buckets", epsilon=50, **TREES).fit(sites(frame), "y")
    rows = sites(frame[:3], groups=GROUPS)
    assert hr.explain(model, rows).names[2:] == ("telco",)
    with patch.object(reasons, "fewest_columns", lambda _: 3):
        assert hr.explain(model, rows).names[2:] == ("telco.bills", "telco.usage")


@pytest.mark.slow
def test_a_buckets_models_reasons_are_refused_since_they_name_the_partners_bins():
    """The label holder knows every leaf and cut, so it lists the sums that the bins can give."""
    rng, names = np.random.default_rng(0), [f"x{at}" for at in range(12)]
    frame = pd.DataFrame(rng.random((3000, 12)), columns=names)
    label = frame.sum(axis=1) + rng.logistic(size=3000) / 4 > 6
    frame = frame.reset_index(names="id")
    by_site = {"bank": frame[["id"]].assign(y=label), "telco": frame}
    card = hr.ScorecardClassifier(150, protocol="buckets", epsilon=6, max_bins=16)
    card.fit(hr.simulate(by_site, id="id"), "y")
    study = {"telco": hr.Study(id="id", reasons={str(at): names[at::4] for at in range(4)})}
    policy = replace(CONSENT, strategies=("buckets",))

    def asked(**more):
        few = {site: table[:100] for site, table in by_site.items()}
        return hr.simulate(few, id="id", study=study, policy=replace(policy, **more))

    card.predict(asked())
    with pytest.raises(hr.PolicyError, match="this site's bins"):
        hr.explain(card, asked())

    bins = card.summary().to_frame().query("bin != '(blank)'")
    points = [bins.points[bins.column == name].to_numpy() for name in names[::4]]
    cuts = [bins.high[bins.column == name].dropna().to_numpy() for name in names[::4]]
    true = np.array(
        [own.searchsorted(frame[x][:100]) for own, x in zip(cuts, names[::4], strict=True)]
    )
    sums = -sum(np.ix_(*points)) / card.summary().scale.per_logit
    heard = hr.explain(card, asked(allow_few_columns=True)).to_frame()["telco.0"].to_numpy()
    heard = heard - np.median(heard - sums[tuple(true)])  # a constant, from the nodes' sizes
    read = np.unravel_index(abs(sums.ravel() - heard[:, None]).argmin(axis=1), sums.shape)
    assert (read == true).all(axis=0).mean() > 0.7


def best_reading(explained, name):
    """The R2 with which a label holder that knows 300 people's cells reads the others'."""
    seen, cells = explained.to_frame(), COMMON[name].to_numpy()
    reader = hr.BoostingRegressor(40, max_depth=3, min_samples_leaf=5).fit(seen[:300], cells[:300])
    return reader.score(seen[300:], cells[300:])


def test_a_group_hides_its_columns_as_a_lone_column_would_not(regression):
    def reading():
        return best_reading(hr.explain(regression, sites(COMMON, groups=GROUPS)), "calls")

    def one_each(part, _declared, used):
        return [feature.name for feature in part.features], {at: at for at in used}

    assert reading() < 0.45  # a third of its group's variance is the column's
    with patch.object(reasons, "_groups", one_each):
        assert reading() > 0.95


def test_a_sealed_partner_and_the_dealer_see_only_masked_values(sealed):
    def seen(site):
        federation = sites(COMMON[:20], groups=GROUPS)
        with federation.observe(site) as view:
            hr.explain(sealed, federation)
        return [event.content for event in view if event.step != "sent"]

    def weights_look_uniform():
        arrays = [array for message in seen("telco") for array in getattr(message, "arrays", ())]
        return looks_uniform(next(array for array in arrays if array.ndim == 3))

    def no_mask(_source, ring, owner, shape):
        return ring.zeros(shape)

    assert weights_look_uniform()
    with patch.object(Preprocessing, "private_mask", no_mask):
        assert not weights_look_uniform()
    assert not [m for m in seen("telco") if type(m).__name__ in ("NodeSizes", "Revealed")]
    assert "bills" not in repr(seen(None)) and "bills" in repr(seen("bank"))
    assert [m.what for m in seen("bank") if type(m).__name__ == "Revealed"] == ["scores", "reasons"]
    assert not any(column in repr(seen("bank")) for column in ("late", "roams"))


@pytest.mark.slow
def test_an_oblivious_transfers_lanes_have_pads_of_their_own():
    """With one pad for all its lanes, a word's unused players would show the others."""
    model = hr.BoostingClassifier(10, protocol="buckets", epsilon=50, **TREES).fit(
        sites(FRAME), "y"
    )

    def differences_look_uniform():
        federation = sites(COMMON[:20], groups=GROUPS)
        with federation.observe("telco") as view:
            hr.explain(model, federation)
        sent = (getattr(event.content, "words", np.zeros(0)) for event in view)
        words = next(words for words in sent if words.ndim == 3)
        return looks_uniform(words[..., 1:] - words[..., :1])

    def one_pad(keys, salt, n_lanes=1):
        return keys[:, :1].repeat(n_lanes, axis=1)

    assert differences_look_uniform()
    with patch("hedgerow.crypto.ot._hashed", one_pad):
        assert not differences_look_uniform()

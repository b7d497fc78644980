"""What a site sees. Every check has a control, in which it finds what it looks for."""

from contextlib import nullcontext
from unittest.mock import patch

import msgspec
import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.crypto.keystream import Keystream
from hedgerow.crypto.rlwe import Query
from hedgerow.federation.messages import encode
from hedgerow.models.trees.newton import NewtonCriterion
from tests.helpers import Wiretap, bodies, patients
from tests.vertical.controls import (
    train_and_score,
    with_control,
    without_dealt_randomness,
    without_lattice_secrets,
    without_rounding,
)
from tests.vertical.parties import divide, looks_uniform, recorded, small, tables


@with_control(without_dealt_randomness, without_lattice_secrets)
@pytest.mark.parametrize(("loss", "n_sites"), [("logistic", 2), ("squared_error", 3)])
@pytest.mark.slow
def test_all_that_a_site_receives_looks_uniform(loss, n_sites, setting, is_safe):
    with setting():
        views = train_and_score(patients(loss, 2000), loss, n_sites, validation_fraction=0.2)
    for site in views.messages:
        arrays = views.shares(site)
        assert all(looks_uniform(array) for array in arrays if array.size >= 200) == is_safe


@pytest.mark.parametrize("is_reused", [False, True])
def test_no_pad_is_used_twice(is_reused):
    def query(public, n_vectors, randomness):
        return Query(public, n_vectors, randomness or Keystream(bytes(16)))

    with patch("hedgerow.mpc.histogram.Query", query) if is_reused else nullcontext():
        views = train_and_score(patients())
    # Under one secret, the first elements of two queries would differ only by noise.
    vectors = [row for a in views.shares("telco") if a.shape[1:] == (4096,) for row in a]
    high_bits = {(vector[:4] >> 32).tobytes() for vector in vectors}
    assert (len(high_bits) < len(vectors)) == is_reused


def test_a_site_is_sent_nothing_but_shares_and_the_listed_outputs():
    views = train_and_score(patients(), validation_fraction=0.2)
    fields = {
        type(message).__name__: set(message.__struct_fields__)
        for message in views.messages["telco"]
        if type(message).__name__ not in ("Invitation", "KeyShares", "SitesSecret")
    }
    assert fields == {
        "SiteRoles": {"label_holder", "columns", "hashes"},
        "Common": {"is_common", "repeats_at"},
        "SmallNodes": {"nodes"},
        "Begin": {"run", "seed"},
        "Resume": {"problem", "n_trees"},
        "DealerKey": {"key"},
        "Opening": {"arrays"},
        "Round": {"grows"},
        "Shift": {"bits", "label_steps", "may_have_wrapped", "hessian_bits"},
        "FewColumns": {"are_few"},
        "Level": {"parents", "owners", "wanted"},
        "OwnChoices": {"places"},
        "Finish": {"name", "n_trees"},
    }
    assert views.of("bank", "Dealt")  # so a message beyond this list would have been recorded


@pytest.mark.parametrize(("site", "other"), [("bank", "telco"), ("telco", "bank")])
@pytest.mark.slow
def test_sizes_do_not_depend_on_a_partners_data(site, other):
    """The columns `a` and `b` decide the label, so that the tree's shape and owners stay put."""
    rows = np.arange(2000)
    frame = pd.DataFrame({"a": rows % 2, "b": rows // 2 % 2})
    frame["y"] = 8.0 * frame.a + frame.b

    def sizes(change):
        by_site = tables(frame)
        by_site[other] = change(by_site[other].sort_index())
        sites = hr.simulate(by_site, id="id")
        with recorded() as views:
            small("squared_error", 1, max_depth=2).fit(sites, "y").evaluate(sites)
        return (
            [type(message) for message in views.messages[site]],
            [array.shape for array in views.shares(site)],
            [len(message.places) for message in views.of(site, "OwnChoices")],
            [len(encode(message)) for message in views.of(site, "Common", "SiteRoles", "Level")],
        )

    def varied(table):
        noise = np.random.default_rng(0).normal(size=2000)
        table = table.assign(c=np.where(noise > 1, np.nan, noise), d=(rows // 4 % 9).astype(str))
        return pd.concat([table, table[:500].assign(id=rows[:500] + 5000)])

    usual = sizes(lambda table: table.assign(c=0, d="same"))
    assert sizes(varied) == usual
    assert sizes(lambda table: table.assign(c=0, d="same", e=0)) != usual  # a listed output


def test_an_owner_hears_one_of_the_candidates_that_tie():
    """Four columns split the rows alike, which is not for their owner to hear of a node."""
    frame = pd.DataFrame({name: np.arange(400) % 2 for name in "abcdefghy"}).assign(
        a=0, c=0, e=0, g=0
    )
    choices = []

    def choose(*arguments, original=NewtonCriterion.choose):
        chosen = original(*arguments)
        choices.extend(chosen[2])
        return chosen

    with patch.object(NewtonCriterion, "choose", choose):
        views = train_and_score(frame, n_estimators=1, max_depth=1)
    (choice,) = choices
    assert len(choice.places) > 1
    assert [message.places for message in views.of("bank", "OwnChoices")] == [[]]
    assert [len(message.places) for message in views.of("telco", "OwnChoices")] == [1]


def test_no_id_name_or_value_reaches_another_party():
    frame = patients().rename(index="customer-{:04}".format, columns={"dose": "roaming"})
    frame["roaming"] = np.where(frame.roaming > 0, 987654.25, 987656.25)
    words = [b"customer-0123", b"roaming", b"north"]
    for value in (987654.25, 987655.25):  # a cell, and the threshold above it
        words += [str(value).encode(), encode(value), np.float64(value).tobytes()]

    def found(*contents):
        return {word for word in words for content in contents if word in content}

    sites = divide(frame)
    wiretap = Wiretap(sites)
    with recorded() as views:
        model = small().fit(sites, "y")
        model.predict(sites)
    parts, overview = model.model_.parts, model.model_.overview
    assert not found(wiretap.everything())
    assert not found(*(encode(m) for messages in views.messages.values() for m in messages))
    assert not found(*map(msgspec.json.encode, [parts["bank"], overview]))

    assert found(msgspec.json.encode(parts["telco"])) == {b"roaming", b"north", b"987655.25"}
    small(monotonic_cst={"roaming": 1}).fit(sites, "y")  # a name that the job gives is public
    assert found(wiretap.everything()) == {b"roaming"}


@pytest.mark.parametrize(
    ("spoil", "secret"),
    [
        (lambda table: table.assign(id="1.23457E+15"), "23457"),
        (lambda table: table.assign(dose="high"), "dose"),
        (lambda table: table.drop(columns="dose"), "dose"),
    ],
)
def test_errors_keep_ids_and_column_names_at_their_site(spoil, secret):
    model, by_site = small().fit(divide(patients()), "y"), tables(patients())
    sites = hr.simulate(by_site | {"telco": spoil(by_site["telco"])}, id="id")
    wiretap = Wiretap(sites)
    with pytest.raises(hr.DataError, match=secret):  # as the site's own operator sees it
        model.predict(sites)
    (abort,) = bodies(wiretap.received["telco"], "Abort")
    assert secret not in abort["reason"]


def test_one_part_says_nothing_of_the_leaf_values():
    parts = small(n_estimators=30).fit(divide(patients()), "y").model_.parts.values()
    shares = np.array([[s for tree in part.leaf_shares for s in tree] for part in parts], np.uint64)
    assert all(map(looks_uniform, shares))
    assert not looks_uniform(shares.sum(axis=0))


@with_control(without_rounding)
def test_final_scores_are_rounded(setting, is_safe):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(-1.5, 1.5, (600, 2)), columns=["a", "b"])
    sites = divide(frame.assign(y=frame.b))
    model = small("squared_error").fit(sites, "y")
    with setting():
        steps = (model.predict(sites) - model.model_.label.base[0]) * 2**10
    assert np.allclose(steps, np.rint(steps), atol=1e-6) == is_safe

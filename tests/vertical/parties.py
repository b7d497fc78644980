"""Dividing a table's columns among sites, and recording what each party sees."""

from collections import defaultdict
from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

import numpy as np
from msgspec import UNSET
from scipy.stats import chisquare

import hedgerow as hr
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from tests.helpers import estimator

NAMES = ("bank", "telco", "shop", "clinic")


def tables(frame, n_sites=2, own=("y",)):
    """The columns dealt out in turn, with the index as `id`. The bank also has the `own` columns,
    and is the only site to keep the rows in order."""
    features, frame = [name for name in frame if name not in own], frame.assign(id=frame.index)
    by_site = {
        name: frame[["id", *features[site::n_sites]]].sample(frac=1, random_state=site)
        for site, name in enumerate(NAMES[:n_sites])
    }
    return by_site | {"bank": frame[["id", *features[::n_sites], *own]]}


def divide(frame, n_sites=2, own=("y",), **options):
    return hr.simulate(tables(frame, n_sites, own), id="id", **options)


def small(loss="logistic", n_estimators=3, **parameters):
    return estimator(loss, n_estimators, **{"max_bins": 16, "learning_rate": 0.3} | parameters)


def forest(loss="logistic", n_estimators=3, **parameters):
    kind = hr.ForestRegressor if loss == "squared_error" else hr.ForestClassifier
    return kind(n_estimators, **{"max_bins": 16, "max_depth": 4} | parameters)


class Views:
    """By site: every message as the site reads it, with those from other sites decrypted,
    but for the flights of oblivious transfer with the coordinator.
    And, for the coordinator, the result of every secure sum with its width in bits."""

    def __init__(self):
        self.messages, self.sums = defaultdict(list), []

    def of(self, site, *kinds):
        return [message for message in self.messages[site] if type(message).__name__ in kinds]

    def shares(self, site):
        """The arrays that should tell the site nothing."""
        return [
            array
            for message in self.of(site, "Opening", "Dealt")
            for array in getattr(message, "arrays", None) or [message.share]
        ]


@contextmanager
def recorded():
    views = Views()

    def at_site(method):
        original = getattr(SiteChannel, method)

        def listen(channel, *arguments, **options):
            heard = original(channel, *arguments, **options)
            for message in heard.values() if isinstance(heard, dict) else [heard]:
                if type(message).__name__ not in ("Announced", "Relayed"):  # still encrypted
                    is_ot = method == "receive_own" and type(message).__name__ == "Opening"
                    views.messages[channel.name] += [] if is_ot else [deepcopy(message)]
            return heard

        return patch.object(SiteChannel, method, listen)

    def total(channel, *forms, original=CoordinatorChannel.total):
        sums = original(channel, *forms)
        views.sums += [(form.bits, total.copy()) for form, total in zip(forms, sums, strict=True)]
        return sums

    with (
        at_site("receive"),
        at_site("receive_own"),
        at_site("announce"),
        at_site("exchange"),
        patch.object(CoordinatorChannel, "total", total),
        # It is trained as a federation of one, whose messages never leave the label holder.
        patch("hedgerow.runtime.own_model.fit_own_model", return_value=UNSET),
    ):
        yield views


def looks_uniform(array):
    """Whether each byte of an element is. A uniform array fails once in a thousand million."""
    lanes = np.ascontiguousarray(array).view(np.uint8).reshape(-1, array.itemsize).T
    nibbles = [half for lane in lanes for half in (lane >> 4, lane & 15)]
    return all(chisquare(np.bincount(lane, minlength=16)).pvalue > 1e-11 for lane in nibbles)

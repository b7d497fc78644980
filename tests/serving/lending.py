"""Small vertical models, their batch predictions, and requests for the same rows."""

import functools
import http.client
import json
import tempfile
from contextlib import closing

import pandas as pd

import hedgerow as hr
from tests.reasons.lending import BANK, customers, tables

RULES = {"actions": ("serve",), "allow_few_trees": True, "allow_few_columns": True}
RULES |= {"strategies": ("buckets", "sealed", "two-party")}


@functools.cache
def trained(protocol, label="binary", n_sites=2, kind="trees"):
    """The model, and each site's table."""
    by_site = tables(customers(500, label=label), n_sites)
    is_classes = label in ("binary", "classes")
    if kind == "linear":
        estimator = (hr.LogisticRegression if is_classes else hr.LinearRegression)(
            protocol=protocol
        )
    elif kind == "forest":
        estimator = hr.ForestClassifier(3, max_depth=4, max_bins=8, protocol=protocol)
    else:
        options = {"epsilon": 4} if protocol == "buckets" else {}
        estimator = (hr.BoostingClassifier if is_classes else hr.BoostingRegressor)(
            4, max_depth=3, max_bins=8, learning_rate=0.5, protocol=protocol, **options
        )
    return estimator.fit(hr.simulate(by_site, id="id"), "y").model_, by_site


def requests(by_site):
    return json.loads(json.dumps(by_site["bank"][["id", *BANK]].to_dict("records")))


def partners(by_site):
    return {site: table for site, table in by_site.items() if site != "bank"}


def in_batch(model, by_site, reasons=None, **options):
    """The rows of `hedgerow predict`."""
    with tempfile.TemporaryDirectory() as folder:
        sites = hr.simulate(by_site, id="id", folder=folder, **options)
        name = model.score(sites, "parquet", reasons=reasons).name
        return records(pd.read_parquet(f"{folder}/bank/{name}"))


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def call(url, path, body=None, headers=(), tls=None):
    """The status, and the answer. `tls` is a context, and the name on the certificate."""
    with closing(http.client.HTTPConnection(url.partition("//")[2], timeout=60)) as connection:
        connection.connect()
        if tls:
            connection.sock = tls[0].wrap_socket(connection.sock, server_hostname=tls[1])
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | dict(headers)
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())

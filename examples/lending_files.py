"""Make up the four files of docs/lending.md, in the current folder.

bank.csv and telco.csv are for training. applicants.csv and telco_today.csv are from a year later,
when applicants owe more.
"""

import csv
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
BANKS_SPELLINGS = ["07400{}", "07400 {}", "(07400) {}", " 07400-{}"]
TELCOS_SPELLINGS = ["+447400{}", "447400{}", "+44 7400 {}", "+44 (0)7400 {}", "00447400{}"]


def people(first, n, debt):
    """The bank's columns and the telco's, as each knows them. The telco has 60% of the people."""
    care, means = rng.normal(size=(2, n))  # which neither company records
    bank = {
        "income": np.exp(10.3 + 0.3 * means + rng.normal(0, 0.2, n)).round(-2),
        "debt_ratio": rng.beta(debt, 6, n).round(2),
        "years_in_job": rng.gamma(2, 3, n).round(),
        "housing": rng.choice(["rents", "owns", "family"], n, p=[0.5, 0.35, 0.15]),
    }
    telco = {
        "late_bills": rng.poisson(np.exp(0.3 - 0.7 * care)),
        "days_to_pay": np.exp(2.5 - 0.4 * care + rng.normal(0, 0.3, n)).round(),
        "months_as_customer": rng.gamma(3, 12 * np.exp(0.3 * care)).round(),
        "calls": rng.poisson(80 * np.exp(0.2 * means + rng.normal(0, 0.3, n))),
        "data_gb": np.exp(2 + 0.4 * means + rng.normal(0, 0.4, n)).round(1),
        "roaming_days": rng.poisson(np.exp(1 + 0.6 * means)),
    }
    log_odds = -3.2 - 0.9 * care - 0.6 * means + 4 * bank["debt_ratio"]
    log_odds += 0.4 * (bank["housing"] == "rents") - 0.05 * bank["years_in_job"]
    defaulted = np.where(rng.logistic(size=n) < log_odds, "yes", "no")
    numbers = first + np.arange(n)
    is_shared = numbers % 5 < 3
    subscribers = np.where(is_shared, numbers, numbers + 500_000)
    bank = {"phone": spelt(numbers, BANKS_SPELLINGS)} | bank
    telco = {"phone": spelt(subscribers, TELCOS_SPELLINGS)} | telco
    return bank, telco, defaulted


def spelt(numbers, spellings):
    return [rng.choice(spellings).format(number) for number in numbers]


def write(name, columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


bank, telco, defaulted = people(100_000, 6000, debt=2)
opened = np.datetime64("2023-01-01") + rng.integers(0, 730, len(defaulted))
write("bank.csv", bank | {"opened": opened, "defaulted": defaulted})
write("telco.csv", telco)

bank, telco, _ = people(200_000, 1000, debt=3)
write("applicants.csv", bank)
write("telco_today.csv", telco)

"""Make up the four files of docs/hospital-study.md, in the current folder.

Older and sicker patients are likelier to be treated. Given the rest, treatment multiplies the
hazard of death by 0.7, and the odds of a complication by 0.6.
"""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)


def cohort(n, mean_age, yes="yes", no="no", sexes=("female", "male"), blank="", umol=False):
    age = rng.normal(mean_age, 11, n).clip(25, 98).round()
    male, diabetes = rng.random(n) < 0.55, rng.random(n) < 0.3
    creatinine = np.exp(rng.normal(0.004 * (age - 68) + 0.1 * male, 0.28))  # mg/dL
    severity = 0.04 * (age - 68) + 1.2 * np.log(creatinine) + 0.5 * diabetes
    treated = rng.logistic(size=n) < severity - 0.2
    complication = rng.logistic(size=n) < 1.3 * severity - 1.1 + np.log(0.6) * treated
    death = rng.exponential(2000 * np.exp(-severity) / 0.7**treated)
    last_seen = rng.uniform(400, 1800, n)
    written = (88.4 * creatinine).round().astype(int) if umol else creatinine.round(2)
    return {
        "age": age.astype(int),
        "sex": np.where(male, sexes[1], sexes[0]),
        "diabetes": np.where(diabetes, yes, no),
        "creatinine": np.where(rng.random(n) < 0.05, blank, written.astype(str)),
        "treated": np.where(treated, yes, no),
        "complication": np.where(complication, yes, no),
        "days": np.ceil(np.minimum(death, last_seen)).astype(int),
        "died": np.where(death < last_seen, yes, no),
    }


def text(columns, separator):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


files = {
    "leeds.csv": text(cohort(900, 68), ","),
    "york.csv": "Cohort extract\nFor research use only\n\n"
    + text(cohort(600, 71, "Y", "N", ("Female", "Male"), blank="NA"), ","),
    "hull.tsv": text(cohort(400, 66, "1", "0", blank="-999"), "\t"),
    "kiel.csv": text(cohort(500, 69, "TRUE", "FALSE", ("w", "m"), umol=True), ";").replace(
        "age;sex", "Alter;Geschlecht"
    ),
}
for name, content in files.items():
    Path(name).write_text(content)

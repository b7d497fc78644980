"""Four hospitals, with the same columns about different patients, predict readmission.

The patients are made up. This writes hospitals.html and readmission.json in the current folder.
"""

import numpy as np

import hedgerow as hr

rng = np.random.default_rng(0)


def patients(n, mean_age):
    age = rng.normal(mean_age, 12, n).clip(18, 100).round()
    stays = rng.poisson(0.8, n)
    sodium = rng.normal(139, 4, n).round()
    creatinine = rng.lognormal(0, 0.4, n).round(2)
    ward = rng.choice(["cardiology", "general", "respiratory", "surgery"], n)
    lives_alone = rng.random(n) < 0.3
    risk = (age - 65) / 25 + 0.6 * stays + 1.3 * (sodium < 135) + 0.8 * (ward == "respiratory")
    risk += 2 * np.log(creatinine) * (ward == "cardiology") + 1.2 * lives_alone * (age > 70)
    return {
        "age": age,
        "earlier stays": stays,
        "sodium": sodium,
        "creatinine": np.where(rng.random(n) < 0.15, np.nan, creatinine),
        "pulse": rng.normal(78, 12, n).round(),
        "haemoglobin": rng.normal(130, 15, n).round(),
        "weight": rng.normal(76, 14, n).round(1),
        "ward": ward,
        "lives alone": lives_alone,
        "readmission": risk + rng.logistic(size=n) > 2,
    }


hospitals = {
    "City": patients(4000, mean_age=58),
    "Coast": patients(900, mean_age=74),
    "Hills": patients(600, mean_age=68),
    "Valley": patients(500, mean_age=63),
}
model = hr.BoostingClassifier(50, max_depth=3, learning_rate=0.2)

# First, on a sample: is it worth joining, and what would differential privacy cost?
study = hr.compare(
    model, hospitals, "readmission", variants=["cyclic", "private"], epsilons=[0.3, 1, 3]
)
print(study)
hr.write_report(study, "hospitals.html")

# Then train on every row. For real hospitals, hr.listen takes the place of hr.simulate.
model.fit(hr.simulate(hospitals), "readmission")
model.save("readmission.json")

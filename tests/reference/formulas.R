# python -m tests.formulas.trial | Rscript tests/reference/formulas.R > tests/reference/formulas.json
suppressMessages({ library(splines); library(survival) })
d <- read.csv(file("stdin"), stringsAsFactors = TRUE)
d$smoker <- d$smoker == "True"
d$site <- factor(rep_len(c("hull", "leeds", "york"), nrow(d)))
tight <- glm.control(epsilon = 1e-12, maxit = 100)

# Where Hedgerow places the knots, `placed` has the formula at those that it reports.
figures <- function(model, text, placed = text) {
  f <- as.formula(placed)
  fit <- suppressWarnings(switch(model, linear = lm(f, d), cox = coxph(f, d),
                                 glm(f, family = model, data = d, control = tight)))
  b <- coef(fit)
  list(model = model, formula = text, placed = placed, names = I(names(b)), coefficients = I(unname(b)),
       errors = I(unname(sqrt(diag(vcov(fit))))))
}
cat(jsonlite::toJSON(digits = 9, auto_unbox = TRUE, na = "null", list(
  figures("binomial", "y ~ bs(age, df=4) + sex * treated",
          "y ~ bs(age, knots=60, Boundary.knots=c(32, 85)) + sex * treated"),
  figures("binomial", "y ~ ns(age, knots=c(50, 60, 70), Boundary.knots=c(40, 80)) * sex + smoker"),
  figures("linear", "log(cost) ~ poly(age, 3) + poly(bmi, 2, raw=TRUE) + factor(grade) + site"),
  figures("linear", "cost ~ (age + sex + stage)^2 - age:stage"),
  figures("linear", "cost ~ stage/age + I(-bmi^2/1e2) + I(years^-0.5) + I((age - 60)^2)"),
  figures("linear", "cost ~ 0 + age + sex * stage"),
  figures("linear", "cost ~ sex:stage + sex:log(bmi) - 1"),
  figures("linear", "cost ~ sex:stage"),
  figures("linear", "cost ~ sex + stage %in% sex + age:sex:smoker"),
  figures("linear", "cost ~ age:sex + sex:stage"),
  figures("linear", "cost ~ bs(age, knots=c(50, 70), degree=1, Boundary.knots=c(30, 90)):sex"),
  figures("linear", "cost ~ . - y - visits - entry - time - died - site + sqrt(years)"),
  figures("linear", "cost ~ 1"),
  figures("binomial", "y ~ 0 + stage + exp(-years/2) + factor(grade, levels=c(30, 2, 10))"),
  figures("poisson", "visits ~ relevel(stage, ref='II') * treated + offset(log(years))"),
  figures("poisson", "visits ~ 0 + sex + log2(bmi) + offset(log(years))"),
  figures("cox", "Surv(time, died) ~ ns(age, df=3) + sex * treated",
          "Surv(time, died) ~ ns(age, knots=c(55, 65), Boundary.knots=c(33, 85)) + sex * treated"),
  figures("cox", "Surv(entry, time, died) ~ log(age) + stage + sex:treated"))), "\n")

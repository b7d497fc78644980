# Rscript tests/reference/validation.R > tests/reference/validation.json
suppressMessages({library(metafor); library(survival); library(jsonlite)})
set.seed(1)
pooled <- lapply(list(c(3, 0.3), c(4, 0), c(5, 0.1), c(12, 0.5), c(40, 0.05)), function(design) {
  errors <- round(runif(design[1], 0.05, 0.3), 4)
  estimates <- round(rnorm(design[1], 1, sqrt(errors^2 + design[2]^2)), 4)
  fits <- lapply(c("knha", "z"), function(test) rma(estimates, sei = errors, method = "REML",
    test = test, control = list(threshold = 1e-12, maxiter = 10000)))
  ends <- sapply(fits, function(fit) {
    new <- predict(fit, pi.type = "Riley")
    c(new$ci.lb, new$ci.ub, new$pi.lb, new$pi.ub)
  })
  fit <- fits[[1]]
  list(estimates = estimates, errors = errors, expected = list(
    estimate = fit$b[1], low = min(ends[1, ]), high = max(ends[2, ]),
    prediction_low = min(ends[3, ]), prediction_high = max(ends[4, ]),
    tau = sqrt(fit$tau2), i_squared = fit$I2 / 100, p_value = fit$QEp))
})
risk <- round(rnorm(120), 1)
time <- ceiling(10 * rexp(120, exp(risk)))
event <- rbinom(120, 1, 0.7)
found <- concordance(Surv(time, event) ~ risk, reverse = TRUE)
cat(toJSON(auto_unbox = TRUE, digits = 10, list(pooled = pooled, concordance = list(
  risk = risk, time = time, event = event, estimate = found$concordance, error = sqrt(found$var)))), "\n")

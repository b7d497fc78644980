# python -m tests.classical.visits | Rscript tests/reference/inference.R > tests/reference/inference.json
suppressMessages({ library(lme4); library(survival); library(sandwich); library(MASS) })
d <- read.csv(file("stdin"))
tight <- glm.control(epsilon = 1e-12, maxit = 100)
on <- function(label, rest = "") as.formula(paste(label, "~ age + smoker + ward", rest))

figures <- function(fit, v = vcov(fit), b = coef(fit), ...) {
  v <- as.matrix(v); wards <- c("wardnorth", "wardwest")
  a <- 10 * (names(b) == "age") + (names(b) == "wardnorth") - (names(b) == "wardwest")
  list(coefficients = unname(b), errors = unname(sqrt(diag(v))),
       log_likelihood = as.numeric(logLik(fit)), aic = AIC(fit),
       contrast = c(sum(a * b), sqrt(a %*% v %*% a)),
       wald = c(b[wards] %*% solve(v[wards, wards], b[wards])), ...)
}
fits <- list(
  linear = lm(on("amount"), d),
  logistic = glm(on("case"), binomial, d, control = tight),
  poisson = glm(on("count", "+ offset(exposure)"), poisson, d, control = tight),
  gamma = glm(on("cost"), Gamma("log"), d, control = tight),
  negative_binomial = glm.nb(on("count", "+ offset(exposure)"), d, control = tight))
out <- list()
for (name in names(fits)) {
  fit <- fits[[name]]
  more <- switch(name, gamma = list(dispersion = summary(fit)$dispersion),
                 negative_binomial = list(theta = fit$theta, theta_error = fit$SE.theta), NULL)
  out[[paste(name, "model")]] <- figures(fit, parameters = more)
  out[[paste(name, "robust")]] <- figures(fit, vcovCL(fit))
  out[[paste(name, "clustered")]] <- figures(fit, vcovCL(fit, d$person))
  weighted <- suppressWarnings(update(fit, weights = w))
  out[[paste(name, "weighted")]] <- figures(weighted, vcovCL(weighted))
}
out[["logistic weighted"]][c("log_likelihood", "aic")] <- NULL  # R rounds the weights
coxes <- list(cox = on("Surv(days, event)"), cox_tied = on("Surv(months, event)"),
              cox_late = on("Surv(entry, days, event)"),
              cox_stratified = on("Surv(months, event)", "+ strata(site)"))
for (name in names(coxes)) {
  f <- coxes[[name]]
  out[[paste(name, "model")]] <- figures(coxph(f, d))
  out[[paste(name, "robust")]] <- figures(coxph(f, d, cluster = seq_len(nrow(d))))
  out[[paste(name, "clustered")]] <- figures(coxph(f, d, cluster = person))
  weighted <- figures(coxph(f, d, weights = w, cluster = seq_len(nrow(d))))
  out[[paste(name, "weighted")]] <- weighted[setdiff(names(weighted), c("log_likelihood", "aic"))]
}
mixed <- list(
  "linear reml" = lmer(on("amount", "+ (1 | site)"), d),
  "linear ml" = lmer(on("amount", "+ (1 | site)"), d, REML = FALSE),
  "logistic ml" = glmer(on("case", "+ (1 | site)"), d, binomial,
                        control = glmerControl("bobyqa", tolPwrss = 1e-12)))
for (name in names(mixed)) {
  fit <- mixed[[name]]
  out[[name]] <- figures(fit, b = fixef(fit), intercepts = ranef(fit)$site[, 1],
                         parameters = list(site_variance = VarCorr(fit)$site[1]))
}
without_ward <- function(fit) 2 * as.numeric(logLik(fit) - logLik(update(fit, . ~ . - ward)))
out$likelihood_ratios <- lapply(c(fits, list(cox = coxph(on("Surv(days, event)"), d))), without_ward)
cat(jsonlite::toJSON(out, auto_unbox = TRUE, digits = I(8), null = "null"), "\n")

# From the repository's root: python -m tests.stats.cohorts cohorts.csv
#   Rscript tests/reference/survival_tests.R cohorts.csv tests/reference/survival_tests.json
library(survival)
paths <- commandArgs(TRUE)
rows <- read.csv(paths[1])
rows$treated <- rows$treated == "True"
rows$event <- rows$event == "True"

figures <- function(d) {
  late <- !anyNA(d$entry)
  outcome <- function(d, status) if (late) Surv(d$entry, d$y, status) else Surv(d$y, status)
  d$s <- outcome(d, d$event)
  zph <- function(formula) {
    found <- cox.zph(coxph(formula, d, x = TRUE))$table
    as.list(found[, "chisq"])
  }
  # With late entry, the log-rank test is the score test of Cox's model.
  log_rank <- function(by) {
    if (late) coxph(d$s ~ d[[by]])$score else survdiff(d$s ~ d[[by]])$chisq
  }
  arm <- d[d$treated, ]
  fit <- survfit(outcome(arm, factor(arm$cause, 0:2)) ~ 1, id = seq_len(nrow(arm)))
  kept <- rowSums(fit$n.event) > 0
  list(
    hazards = zph(s ~ x + treated + ward),
    stratified = zph(s ~ x + treated + ward + strata(site)),
    log_rank = list(treated = log_rank("treated"), ward = log_rank("ward")),
    treated = list(
      time = fit$time[kept],
      incidence = signif(t(fit$pstate[kept, 2:3]), 6),
      error = signif(t(fit$std.err[kept, 2:3]), 4)
    )
  )
}
found <- lapply(split(rows, rows$cohort), figures)
jsonlite::write_json(found, paths[2], auto_unbox = TRUE, digits = 8)

# python -m tests.classical.registers | Rscript tests/reference/blanks.R > tests/reference/blanks.json
suppressMessages({ library(mice); library(survival) })
tables <- read.csv(file("stdin"), na.strings = "", stringsAsFactors = TRUE)
terms <- c("age", "marker", "smoker", "ward", "treated")
on <- function(label) reformulate(terms, label)
out <- list()

for (name in c("amount", "case", "died")) {
  d <- tables[tables$table == name, ]
  d$smoker <- factor(d$smoker)
  d$hazard <- nelsonaalen(d, days, died)
  d$log_hazard <- log(d$hazard / max(d$hazard) + 0.01) + 2  # nearer the truth than the hazard alone
  d$of_events <- d$log_hazard * d$died
  used <- c(terms, name, if (name == "died") c("hazard", "log_hazard", "of_events"))
  imputed <- mice(d[used], m = 50, maxit = 5, seed = 1, printFlag = FALSE,
                  defaultMethod = c("norm", "logreg", "polyreg", "polr"))
  fits <- lapply(complete(imputed, "all"), function(rows) {
    rows$days <- d$days
    switch(name, amount = lm(on("amount"), rows), case = glm(on("case"), binomial, rows),
           died = coxph(on("Surv(days, died)"), rows))
  })
  pooled <- pool(fits)$pooled
  out[[name]] <- list(m = 50, coefficients = pooled$estimate, errors = sqrt(pooled$t),
                      between = pooled$b, missing_information = pooled$fmi)
}

# The pooling rules alone.
estimates <- c(0.52, 0.31, 0.66, 0.47, 0.40); errors <- c(0.20, 0.22, 0.19, 0.21, 0.25)
scalar <- pool.scalar(estimates, errors^2, n = 30, k = 4)
statistics <- c(7.1, 3.2, 9.8, 5.5, 6.0); d2 <- mitml:::.D2(statistics, 3)
out$rules <- list(estimates = estimates, errors = errors, statistics = statistics,
                  pooled = c(sqrt(scalar$t), scalar$df, scalar$fmi), test = c(d2$F, d2$v))

# Weighted Kaplan-Meier curves, with robust errors.
d <- tables[tables$table == "whole", ]
p <- fitted(glm(treated ~ age + marker + smoker + ward, binomial, d))
d$w <- ifelse(d$treated == 1, 1 / p, 1 / (1 - p))
d$months <- ceiling(d$days / 60); d$entry <- ifelse(seq_len(nrow(d)) %% 3 == 0, d$days / 2, 0)
curves <- list(days = Surv(days, died) ~ 1, months = Surv(months, died) ~ 1,
               late = Surv(entry, days, died) ~ 1)
for (name in names(curves)) for (arm in 0:1) {
  rows <- d[d$treated == arm, ]
  fit <- survfit(curves[[name]], rows, weights = w, robust = TRUE, id = seq_len(nrow(rows)))
  found <- summary(fit)
  out$curves[[name]][[as.character(arm)]] <-
    list(time = found$time, survival = round(found$surv, 5), errors = round(found$std.err, 5))
}
cat(jsonlite::toJSON(out, digits = 8, auto_unbox = TRUE), "\n")

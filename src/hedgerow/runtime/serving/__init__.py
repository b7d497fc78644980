"""Scoring on request.

| Module    | Its job                                                                    |
|-----------|----------------------------------------------------------------------------|
| `api`     | `serve`, which puts the others together                                    |
| `service` | reading a request's rows, and making the answer's                          |
| `holder`  | the label holder's site, which keeps the job open and sends it the batches |
| `partner` | a partner's index of its table, and its caps                               |
| `tally`   | the lines of the audit log                                                 |
| `web`     | HTTP                                                                       |
"""

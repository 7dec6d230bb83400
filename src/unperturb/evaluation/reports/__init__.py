"""What a run writes for people and for other programs.

- `report.html` has the verdict, the warnings, every figure, pictures and the command. It needs no other file.
- `report.json` has the same for programs, without the pictures.
- `report.tex` has the tables, for a LaTeX document that loads `booktabs` and `graphicx`.
- `results.csv` has a row for each method, attack and budget.
- `predictions.csv` has every draw's answer for every image, at the largest budget.
- `eps.png` draws accuracy against the budget, if there are several.
- `run.json` and the folder `shards` hold the settings and the finished work, from which a run resumes.

In the CSV files, text that a spreadsheet would take for a formula has a `'` before it.
"""

"""Fit gradient boosting to a table, and print its error bound and its worst slices.

The input is a CSV file with a class column and one row per independent sample. For the Adult table of
Barry Becker and Ronny Kohavi, with a header row:

    python examples/where_it_is_wrong.py adult.csv --target income --html report.html
"""

import argparse

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split

import lightning_bounds as lb


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv")
    parser.add_argument("--target", required=True, help="the column to predict")
    parser.add_argument("--drop", nargs="*", default=[], help="columns to leave out, such as an id")
    parser.add_argument("--html", help="where to write the report as a page")
    options = parser.parse_args(arguments)

    X = pd.read_csv(options.csv, skipinitialspace=True).drop(columns=options.drop)
    y = X.pop(options.target)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.5, random_state=0)
    model = HistGradientBoostingClassifier(random_state=0).fit(X_train, y_train)

    report = lb.evaluate(model, (X_train, y_train), (X_test, y_test))
    print(report)
    if options.html:
        report.to_html(options.html)
    return report


if __name__ == "__main__":
    main()

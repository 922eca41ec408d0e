"""Table 7 of "Gentle Local Robustness implies Generalization": AdaBoost and linear SVMs."""

from paper1_data import assign_cells, build_data_parser, load_splits
from paper1_quantities import ESTIMATES, average_quantities, print_table
from sklearn.ensemble import AdaBoostClassifier
from sklearn.svm import LinearSVC

ADABOOST_SETTINGS = [(50, 1.0), (100, 1.0), (50, 0.5), (100, 0.5), (200, 0.1)]
SVM_SETTINGS = [
    (0.1, 1000, 1e-4),
    (1.0, 1000, 1e-4),
    (10.0, 1000, 1e-4),
    (1.0, 2000, 1e-4),
    (1.0, 1000, 1e-3),
]
FAMILIES = {
    "adaboost": {
        f"AdaBoost {n} x {rate}": AdaBoostClassifier(n_estimators=n, learning_rate=rate, random_state=0)
        for n, rate in ADABOOST_SETTINGS
    },
    "svm": {
        f"SVM C={c} iter={steps} tol={tol}": LinearSVC(C=c, max_iter=steps, tol=tol, random_state=0)
        for c, steps, tol in SVM_SETTINGS
    },
}


def main(argv=None):
    parser = build_data_parser(__doc__, cells=[100, 1000, 5000])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    arguments = parser.parse_args(argv)
    splits = load_splits(arguments)
    cells = assign_cells(splits, arguments)
    arrays = [(split.tensors[0].flatten(1).numpy(), split.tensors[1].numpy()) for split in splits]

    rows = []
    for family in arguments.families:
        for name, model in FAMILIES[family].items():
            model.fit(*arrays[0])
            *errors, test_errors = (model.predict(X) != y for X, y in arrays)
            for num_cells, cell_draws in cells.items():
                row = average_quantities(errors, cell_draws, num_cells, num_models=len(FAMILIES[family]))
                rows.append({"model": name, "test": test_errors.mean(), **row})
    print_table("Table 7", rows, ["model", "K", "train", "valid", "test", *ESTIMATES, "pooled", "risk_bound"])
    return rows


if __name__ == "__main__":
    main()

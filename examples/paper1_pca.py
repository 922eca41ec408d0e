"""Table 3 of "Gentle Local Robustness implies Generalization": PCA as the number of components varies."""

import torch
from paper1_data import assign_cells, build_data_parser, load_splits
from paper1_quantities import ESTIMATES, average_quantities, print_table
from sklearn.decomposition import PCA


def main(argv=None):
    parser = build_data_parser(__doc__, cells=[10_000])
    parser.add_argument("--components", type=int, nargs="+", default=[100, 300, 500], help="the values of d")
    arguments = parser.parse_args(argv)
    splits = load_splits(arguments)
    points = [split.tensors[0].flatten(1) for split in splits]
    pixel_count = points[0].shape[1]

    # Components are nested, so one fit covers every d. The paper's loss uses uncentred images.
    pca = PCA(max(arguments.components), random_state=0).fit(points[0].numpy())
    energies = [(split_points @ torch.tensor(pca.components_).T).square() for split_points in points]
    rows = []
    for num_cells, cell_draws in assign_cells(splits, arguments).items():
        for d in arguments.components:
            # The energy of an image in [0, 1] is at most pixel_count, so the clamp only removes rounding error.
            *losses, test_losses = (-energy[:, :d].sum(1).clamp(max=pixel_count) for energy in energies)
            options = {
                "loss_range": (-pixel_count, 0),
                "binary": False,
                "num_models": len(arguments.components),
            }
            rows.append(
                {
                    "d": d,
                    "test": test_losses.mean().item(),
                    **average_quantities(losses, cell_draws, num_cells, **options),
                }
            )
    print_table("Table 3", rows, ["d", "K", "valid", "test", *ESTIMATES, "pooled", "risk_bound"])
    return rows


if __name__ == "__main__":
    main()

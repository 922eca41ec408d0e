"""Cross-validating 8 candidates x 5 folds at real sizes, beside Trainers, Optuna and hand-written CUDA graphs.

ModelSelection runs whole. Each peer is timed on some jobs or steps, after warming up, and scaled to the search.
"""

import functools
import importlib.util
import itertools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset

import lightning_bounds as lb
from benchmarks.harness import QUIET_TRAINER_OPTIONS, BenchmarkRow, measure_seconds, silence_lightning
from benchmarks.tuned_modules import NETWORKS, ImageClassifier, create_images

GRID = {"lr": [3e-4, 1e-3, 3e-3, 1e-2], "dropout": [0.1, 0.3]}
CANDIDATES = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
FOLD_COUNT, BATCH_SIZE = 5, 128
JOB_COUNT = FOLD_COUNT * len(CANDIDATES)
EPOCHS = {**dict.fromkeys(NETWORKS, 10), "ResNet-18": 2}
#: The rows and epochs of each search on a CPU.
CPU_SIZES = {**dict.fromkeys(NETWORKS, (1600, 2)), "MLP": (6400, 3), "ResNet-18": (80, 1)}
PROCESS_COUNTS = [count for count in (1, 2, 4, 8, 14) if count <= os.cpu_count()]
STREAM_COUNTS = (8, 20)
get_images = functools.cache(create_images)


def create_trainer(device, **options):
    return L.Trainer(accelerator=device.type, **QUIET_TRAINER_OPTIONS, **options)


def time_search(network_name, device, row_count, epoch_count, **options):
    """Return the seconds of a search, with a refit of one step, and its result."""
    limits = {"max_epochs": epoch_count, "max_steps": -1}
    selection = lb.ModelSelection(
        lb.Grid(**GRID), cv=FOLD_COUNT, search="exhaustive", fold_trainer=limits, **options
    )
    trainer = create_trainer(device, max_steps=1, callbacks=[selection])
    loader = DataLoader(get_images(row_count), BATCH_SIZE, shuffle=True)
    return measure_seconds(lambda: trainer.fit(ImageClassifier(network_name), loader)), selection.result


def train_job(network_name, device, row_count, epoch_count, candidate):
    """Train on four fifths of the rows, and return the last loss."""
    dataset = Subset(get_images(row_count), range(row_count - row_count // FOLD_COUNT))
    trainer = create_trainer(device, max_epochs=epoch_count)
    trainer.fit(ImageClassifier(network_name, **candidate), DataLoader(dataset, BATCH_SIZE, shuffle=True))
    return trainer.callback_metrics["train_loss"].item()


def run_optuna_trial(journal_path, barrier, *job):
    import optuna

    silence_lightning()
    torch.set_num_threads(1)

    def compute_objective(trial):
        return train_job(*job, {name: trial.suggest_categorical(name, GRID[name]) for name in GRID})

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(journal_path))
    study = optuna.create_study(storage=storage, study_name="search", load_if_exists=True)
    get_images(job[2])
    barrier.wait()
    return measure_seconds(lambda: study.optimize(compute_objective, n_trials=1))


def time_optuna_job(pool, manager, network_name, device, row_count, epoch_count):
    """Return the least seconds per job over PROCESS_COUNTS, and that number of processes."""

    def time_trials(process_count, row_count):
        barrier = manager.Barrier(process_count, timeout=120)
        with tempfile.TemporaryDirectory() as directory:
            arguments = f"{directory}/journal", barrier, network_name, device, row_count, epoch_count
            futures = [pool.submit(run_optuna_trial, *arguments) for _ in range(process_count)]
            return max(future.result() for future in futures) / process_count

    time_trials(max(PROCESS_COUNTS), BATCH_SIZE)
    return min((time_trials(count, row_count), count) for count in PROCESS_COUNTS)


def time_handwritten_graphs(network_name, row_count, step_count, stream_count):
    """Return the seconds for all jobs as one graph each, with the data on the GPU and no logging or scoring."""
    images, labels = (tensor.cuda() for tensor in get_images(row_count).tensors)
    streams, jobs = [torch.cuda.Stream() for _ in range(stream_count)], []

    def capture_job(stream, candidate):
        network = NETWORKS[network_name](candidate["dropout"]).cuda()
        optimizer = torch.optim.AdamW(network.parameters(), candidate["lr"], fused=True, capturable=True)

        def run_step():
            rows = torch.randint(row_count, (BATCH_SIZE,), device="cuda")
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimizer.step()

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            run_step()
            graph.capture_begin()
            run_step()
            graph.capture_end()
        jobs.append((graph, stream, network, optimizer))

    def capture_jobs():
        for stream, candidate in zip(itertools.cycle(streams), CANDIDATES * FOLD_COUNT, strict=False):
            with torch.cuda.stream(stream):
                capture_job(stream, candidate)

    def replay_jobs(count):
        for _, (graph, stream, *_) in itertools.product(range(count), jobs):
            with torch.cuda.stream(stream):
                graph.replay()

    torch.cuda.synchronize()
    setup_seconds = measure_seconds(capture_jobs)
    replay_jobs(2)
    return setup_seconds + measure_seconds(lambda: replay_jobs(25)) * step_count / 25


def generate_rows(device, network_names=tuple(NETWORKS), is_simulated=False):
    """Yield a row for each network and peer. A CPU gets a smaller search, and a simulated GPU only the Trainers."""
    silence_lightning()
    is_gpu = device.type == "cuda" and not is_simulated
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(max(PROCESS_COUNTS), context) as pool:
        for name in network_names:
            row_count, epoch_count = (
                (60_000, EPOCHS[name]) if is_gpu else (320, 1) if is_simulated else CPU_SIZES[name]
            )
            run_job = functools.partial(train_job, name, device, candidate=CANDIDATES[0])
            run_job(BATCH_SIZE, 1)
            # A GPU's epochs are long enough to be scaled, since the Trainer's own setup is negligible beside one.
            timed_epoch_count = 1 if is_gpu else epoch_count
            scale = JOB_COUNT * epoch_count / timed_epoch_count
            peers = {
                "a loop of Trainers": scale
                * measure_seconds(functools.partial(run_job, row_count, timed_epoch_count))
            }
            elapsed, result = time_search(name, device, row_count, epoch_count)
            own_seconds = {}
            if not is_simulated and importlib.util.find_spec("optuna"):
                job_seconds, process_count = time_optuna_job(
                    pool, manager, name, device, row_count, timed_epoch_count
                )
                peers[peer := f"Optuna, {process_count} processes"] = scale * job_seconds
                if not is_gpu:  # On a CPU, processes add cores, so the search gets as many.
                    time_search("MLP", device, 2 * BATCH_SIZE, 1, n_jobs=process_count)
                    own_seconds[peer] = time_search(
                        name, device, row_count, epoch_count, n_jobs=process_count
                    )[0]
            if is_gpu:
                step_count = epoch_count * (row_count - row_count // FOLD_COUNT) / BATCH_SIZE
                peers["hand-written CUDA graphs"] = min(
                    time_handwritten_graphs(name, row_count, step_count, count) for count in STREAM_COUNTS
                )
            work = f"{name}, {row_count:,} rows, {epoch_count} epochs"
            note = ", ".join(
                f"{group.job_count} {group.executor} {group.fallback_reason or ''}".strip()
                for group in result.job_groups
            )
            for peer, peer_seconds in peers.items():
                yield BenchmarkRow(work, own_seconds.get(peer, elapsed), None, peer, peer_seconds, note)

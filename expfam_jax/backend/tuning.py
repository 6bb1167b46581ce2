"""The tuning table: every chunk size and threshold that depends on the platform.

On a CPU a chunk is sized for the cache. On a GPU it only bounds memory, so each size is the memory
budget divided by the number of float64 arrays that the job holds at once.
"""

import dataclasses
from typing import NamedTuple

UNLIMITED = 2**62
# For a GPU that reports no memory limit, as when a program is compiled ahead of time.
DEFAULT_MEMORY_BUDGET = 7 * 10**9
# Temporary arrays may take this fraction of a GPU's memory. The rest is left for the data.
MEMORY_BUDGET_FRACTION = 1 / 8


class _Budget(NamedTuple):
    """The length at which `array_count` float64 arrays fill the memory budget, up to `limit`."""

    array_count: float
    limit: int = UNLIMITED


def _define_row[T](cpu: T, gpu: T | _Budget) -> T:
    return dataclasses.field(default=cpu, metadata={"gpu": gpu})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """The settings of one platform. Each row gives the value on a CPU, and then on a GPU.

    An entry is one number of an array. In the sections on chunks, a setting is the most that one
    chunk holds unless its comment says otherwise.
    """

    # The most that a chunk may store, where it is not sized for a cache.
    stored_entries: int = _define_row(UNLIMITED, _Budget(1))

    # --- Chunks of a batch ---
    # In the widest intermediate array of a distribution's method.
    intermediate_entries: int = _define_row(2**18, _Budget(6))
    sharded_entries: int = _define_row(2**26, _Budget(6))  # The same, when the batch is sharded.
    # A chunk is this many times as large as an input that it rereads.
    shared_input_ratio: int = _define_row(256, 1)
    min_chunk_size: int = _define_row(16, 1)
    chunk_size_multiple: int = _define_row(48, 1)
    # A longer batch is split into chunks that vectorise.
    min_split_size: int = _define_row(2**13, UNLIMITED)
    # A longer batch of plain arithmetic takes one pass, with no chunks.
    min_streamed_size: int = _define_row(2**14, UNLIMITED)
    # With more chunks than this, the batch is copied into a stack.
    max_sliced_chunks: int = _define_row(32, 1024)
    # In the unit vectors that are pushed through a linear map.
    jacobian_entries: int = _define_row(2**17, _Budget(64, limit=2**22))
    # In the parameters of fits from summaries.
    solver_entries: int = _define_row(UNLIMITED, _Budget(10))
    # Fits whose likelihood intervals are searched together, times the square of their size.
    interval_entries: int = _define_row(20000, _Budget(32))
    # Terms or nodes, where A is a sum or an integral.
    series_entries: int = _define_row(2**19, _Budget(4))
    # Fits whose written A is such a sum. Each one iterates as long as the slowest of its chunk.
    series_fits: int = _define_row(64, UNLIMITED)
    # How many such entries an adaptive integral counts as.
    integral_width: int = _define_row(2048, 128)
    cubature_width: int = _define_row(2**17, 2**20)  # The same, on a sphere or a torus.
    # The nodes that such an integral takes at once in one, two and three dimensions: powers of 2.
    cubature_nodes: tuple[int, ...] = _define_row((256, 2048, 8192), (1024, 16384, 65536))
    # In the observations of fits that iterate over them.
    search_entries: int = _define_row(2**17, _Budget(6))
    integral_count: int = _define_row(256, _Budget(2**14))
    # Where each element takes about a thousand integrals or nodes.
    nested_integral_count: int = _define_row(16, _Budget(2**18))
    hinted_tail_count: int = _define_row(2**16, _Budget(64))
    sampler_draws: int = _define_row(2**17, _Budget(2.5))
    inversion_draws: int = _define_row(2**13, _Budget(2**10))  # Draws that invert a computed cdf.
    # In the vectors that are scored against a mixture's components.
    density_entries: int = _define_row(2**19, _Budget(8))
    # In the observations that a batch of posteriors scores, times the size of that batch.
    score_entries: int = _define_row(2**17, _Budget(8))
    # A chunk of replicates holds this many times the observations whose tails are computed at
    # once, so that an interrupt takes effect promptly.
    tail_chunk_count: int = _define_row(64, 64)
    # The size of a refit's chunk of X, relative to that of its response.
    refit_chunk_ratio: int = _define_row(8, 8)
    # In the simulated observations of a study.
    replicate_entries: int = _define_row(2**19, _Budget(16))
    # A study's chunks have one length for replicates of up to `replicate_width_ratio` times this
    # many entries, and one more for each further factor of that ratio.
    min_replicate_width: int = _define_row(64, 64)
    replicate_width_ratio: int = _define_row(16, 16)
    # Rows, over all the regressions in a chunk.
    regression_entries: int = _define_row(2**14, _Budget(8))
    # The same, for searches of very unequal lengths, since a chunk waits for its longest one.
    restarted_regression_entries: int = _define_row(2**10, _Budget(8))
    # Candidate planes that separate a zero-inflated regression's zeros from its other rows.
    separating_plane_count: int = _define_row(8, 8)
    # Responsibilities, over all the data sets in a chunk.
    mixture_entries: int = _define_row(2**15, UNLIMITED)
    # Whether a mixture's restarts take each step in sequence, and not all at once.
    runs_restarts_in_sequence: bool = _define_row(True, False)
    # Rows, over all the data sets whose standard errors are computed.
    mixture_hessian_rows: int = _define_row(2**12, _Budget(2**12))

    # --- Chunks of a sum over rows ---
    # Running totals on a CPU, and terms on a GPU.
    sum_entries: int = _define_row(2**15, _Budget(0.25))
    # More into one running total would accumulate rounding error.
    max_additions: int = _define_row(128, 256)
    inline_sum_entries: int = _define_row(1024, 0)  # A shorter sum runs on the calling thread.
    product_rows: int = _define_row(2048, _Budget(16))  # Where the sum is a matrix product.
    # In the outer products of rows that several columns of weights share.
    shared_row_entries: int = _define_row(2**15, _Budget(4))
    # With fewer weights, forming those once saves less than it takes to compile.
    min_shared_row_weights: int = _define_row(2**15, UNLIMITED)
    # The longest such row, and its most entries for each column of weights.
    max_shared_row_size: int = _define_row(64, 0)
    shared_row_size_ratio: int = _define_row(4, 1)
    product_entries: int = _define_row(2**22, _Budget(4))
    scatter_entries: int = _define_row(2**16, _Budget(0.75))
    # The totals of few groups are replicated up to this many.
    scatter_totals: int = _define_row(2**13, 2**20)
    # Up to this many totals of groups are masked sums, with no scatter.
    masked_totals: int = _define_row(0, 64)
    outcome_rows: int = _define_row(4096, _Budget(2**14))  # Rows of a finite support's table.
    # Products of pairs of columns that many regressions share.
    shared_pair_entries: int = _define_row(2**23, _Budget(4))
    # The same, for few regressions.
    pair_entries: int = _define_row(2**17, _Budget(4, limit=2**17))
    # How many regressions are needed to amortise reading those products.
    min_pair_fits: int = _define_row(32, 1)
    e_step_entries: int = _define_row(2**17, _Budget(2))
    # The minimum and the maximum.
    e_step_rows: tuple[int, int] = _define_row((512, 4096), (8, UNLIMITED))
    # In a mixture's log-likelihood, which is differentiated twice.
    likelihood_entries: int = _define_row(2**14, _Budget(2**10))

    # --- Kernels ---
    # A separate loop over fewer saves less than it takes to compile.
    min_barrier_entries: int = _define_row(4096, UNLIMITED)
    min_vectorized_length: int = _define_row(32, 1)  # A shorter last axis is not vectorised.
    # The longest axis that is reduced by elementwise operations.
    unrolled_axis_length: int = _define_row(6, 16)
    unrolled_component_count: int = _define_row(16, 16)
    unrolled_product_length: int = _define_row(24, 0)  # The summed axis of a filter's products.
    unrolled_matrix_size: int = _define_row(4, 4)
    # The longest vector whose quadratic form is elementwise operations, and no matrix product.
    unrolled_quadratic_size: int = _define_row(16, 8)
    # A smaller batch of fits keeps each search's last Hessian, as does one whose A is numerical.
    # That saves compiling the Hessian again, but each iteration then costs more.
    min_recomputed_hessians: int = _define_row(256, 0)
    # A smaller batch of fits factorises matrices by library calls, which compile faster.
    min_unrolled_batch: int = _define_row(64, 0)
    # The largest that is inverted across the batch, without LAPACK.
    eliminated_matrix_size: int = _define_row(16, 16)
    # The largest that is whitened by a loop, which compiles faster than unrolled code or LAPACK.
    eliminated_whitening_size: int = _define_row(16, 0)
    # The largest Hessian whose inverse gives a regression's step. A larger one is only factorised.
    inverted_matrix_size: int = _define_row(256, 256)
    unrolled_loop_length: int = _define_row(1, 32)  # The longest elementwise loop that is unrolled.
    # The most windows on which one panel is tried. A loop makes a GPU wait for the host.
    window_passes: int = _define_row(10, 1)
    # The numbers of columns in a wide lasso's working sets. Each compiles its own Newton loop.
    working_set_sizes: tuple[int, ...] = _define_row((64, 128, 256, 1024), (64, 256, 1024))
    # A matrix product is fastest on a multiple of this many columns.
    product_column_multiple: int = _define_row(16, 1)

    # --- Markov chains ---
    # Shorter sequences run one after another, and longer ones side by side.
    min_lane_steps: int = _define_row(UNLIMITED, 1)
    # The fewest sequences that an E-step runs in SIMD lanes, and how many a chunk should then hold.
    min_simd_sequences: int = _define_row(16, UNLIMITED)
    chunk_sequences: int = _define_row(48, 1)
    # A sequence this long is cut into SIMD lanes, each of which starts from a guess.
    min_speculative_steps: int = _define_row(2**14, UNLIMITED)
    speculative_lanes: int = _define_row(32, 1)
    # The last steps of a lane, from which the start of the next one is first estimated.
    warm_up_steps: int = _define_row(256, 256)
    # With more states, a step of all the lanes is a matrix product, and no fused reduction.
    unrolled_lane_states: int = _define_row(8, 8)
    # With more states, the matrix products of an associative scan cost more than they save.
    max_associative_states: int = _define_row(0, 16)
    # Probabilities, over all the sequences that a method evaluates at once.
    chain_entries: int = _define_row(2**16, _Budget(128))
    # The same, over all the columns of a Hessian that are computed at once.
    chain_hessian_entries: int = _define_row(2**18, _Budget(128))

    # --- Sequences ---
    # In the covariances of all the steps of a chunk of state-space models.
    sequence_entries: int = _define_row(2**20, _Budget(32))
    # The same, with their derivatives, in a chunk of fits. A CPU is fastest on one fit at a time.
    sequence_fit_entries: int = _define_row(1, _Budget(64))
    # In the inputs and outputs of the steps that one kernel scans.
    scan_block_entries: int = _define_row(2**13, UNLIMITED)
    # Whether independent steps run one at a time, so that their arrays stay in the cache.
    maps_steps_in_sequence: bool = _define_row(True, False)
    # The sequences whose likelihoods are computed side by side, with no stored states. 0 is never.
    filter_lanes: int = _define_row(16, 0)
    shared_filter_lanes: int = _define_row(40, 0)  # The same, where they share their covariances.
    shared_block_entries: int = _define_row(25000, 0)  # In the observations that one kernel reads.
    min_filter_block_length: int = _define_row(8, 8)
    # The most entries in a state and an observation for which that filter's step is unrolled.
    unrolled_filter_size: int = _define_row(7, 0)
    # Fewer steps, over the whole batch, take the form of that filter that compiles fastest.
    min_unrolled_filter_steps: int = _define_row(2**12, UNLIMITED)
    # A sequence this long runs by an associative scan.
    min_parallel_scan_length: int = _define_row(UNLIMITED, 32)

    # --- Sparse designs ---
    # A term of a scatter takes as long as this many terms of a matrix product.
    scatter_cost: int = _define_row(64, 256)
    # A design is stored densely if it has at most this many entries, or this many columns.
    densified_entries: int = _define_row(2**17, 2**17)
    densified_columns: int = _define_row(16, 16)
    # A further block of rows must save this many scattered terms, since it takes time to compile.
    min_block_terms: int = _define_row(2**16, 2**22)

    # --- Elementwise operations that are fused into one kernel ---
    # Such a kernel has one thread, whereas XLA shares a longer loop among several.
    fused_kernel_entries: int = _define_row(4096, 0)
    min_saved_loops: int = _define_row(2, UNLIMITED)  # The fewest that a kernel must replace.

    # --- Reductions that are fused into one kernel ---
    min_fused_entries: int = _define_row(UNLIMITED, 2**16)
    # A matrix product with a side this wide is a batch of reductions.
    min_fused_width: int = _define_row(UNLIMITED, 1024)
    fused_totals: int = _define_row(1, 48)  # The most that a thread keeps in registers.
    fused_inputs: int = _define_row(1, 64)
    fused_thread_count: int = _define_row(1, 2**17)  # Enough to fill the device.
    min_lane_length: int = _define_row(UNLIMITED, 32)  # The fewest rows for each thread.
    # A longer last axis is shared among several threads.
    min_coalesced_length: int = _define_row(UNLIMITED, 256)
    # Enough to use all of each sector that is read from memory.
    coalesced_lane_count: int = _define_row(1, 4)

    # --- Eager calls ---
    # Smaller data are padded, which costs less than compiling for each length.
    padded_entries: int = _define_row(2**21, 2**21)
    padded_search_entries: int = _define_row(2**17, 2**21)  # Where a fit iterates over them.
    # Groups of any sizes share one padded array up to this size, for the same reason.
    group_block_entries: int = _define_row(2**18, 2**22)
    padded_batch_entries: int = _define_row(2**21, 0)  # In a distribution's method.
    padded_regression_entries: int = _define_row(2**15, 2**15)
    padded_mixture_entries: int = _define_row(2**13, 2**13)
    # A regression converts a smaller array to float64, so that all dtypes share a program.
    widened_entries: int = _define_row(2**17, 2**17)
    # The most host data that are sent to the device at once.
    transfer_entries: int = _define_row(2**28, _Budget(8, limit=2**25))
    # The most that are read from a memory map at once.
    memory_map_entries: int = _define_row(2**22, _Budget(8, limit=2**25))
    # NumPy evaluates a result's accessor if each array has fewer, which costs less than compiling.
    host_entries: int = _define_row(2**17, 0)
    # Whether they always run, to save a second pass.
    fuses_elementwise_fallbacks: bool = _define_row(False, True)
    # A larger array is checked on its device, and not by NumPy.
    readback_entries: int = _define_row(UNLIMITED, 1)
    # The fewest fits that iterate over rows, for each thread.
    min_dispatched_fits: int = _define_row(512, UNLIMITED)


CPU_TUNING = Tuning()


def create_gpu_tuning(memory_budget: int) -> Tuning:
    """Create a GPU's settings, for a budget of temporary memory in bytes."""
    settings = {field.name: field.metadata["gpu"] for field in dataclasses.fields(Tuning)}
    for name, value in settings.items():
        if isinstance(value, _Budget):
            settings[name] = min(max(int(memory_budget / (8 * value.array_count)), 1), value.limit)
    return Tuning(**settings)

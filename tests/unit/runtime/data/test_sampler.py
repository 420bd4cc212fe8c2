import random
import tracemalloc
from collections import Counter

from elastic.runtime.data.sampler import GlobalBatchSampler, WholeEpochs


def orders():
    for seed in range(150):
        rng = random.Random(seed)
        length = rng.choice([1, 2, 16, 17, rng.randint(1, 300)])
        yield GlobalBatchSampler(length, rng.randint(1, 40), rng.randint(1, 9), seed), rng


def test_each_epoch_uses_each_sample_once():
    for order, _ in orders():
        steps = range(-(-3 * order.length // order.global_batch))
        seen = [index for step in steps for index in order.samples(step)]
        epochs = [seen[n * order.length : (n + 1) * order.length] for n in range(3)]
        assert all(sorted(epoch) == list(range(order.length)) for epoch in epochs)
        assert order.length < 16 or epochs[0] != epochs[1] != sorted(epochs[1])


def test_any_number_of_ranks_runs_the_same_micro_batches_in_equally_many_rounds():
    for order, rng in orders():
        step = rng.randrange(50)
        ranks = rng.randint(1, 12)
        alone = order.micro_batches(step, 0, 1)
        of_ranks = [order.micro_batches(step, r, ranks) for r in range(ranks)]

        assert [index for spec in alone for index in spec.samples] == order.samples(step)
        assert len({spec.seed for spec in alone}) == len(alone)
        assert {len(own) for own in of_ranks} == {-(-len(alone) // ranks)}
        assert sorted(spec for own in of_ranks for spec in own if not spec.is_padding) == sorted(
            alone
        )
        assert all(spec._replace(is_padding=False) in alone for own in of_ranks for spec in own)


def test_whole_epochs_have_the_same_orders_and_end_with_a_short_step():
    for order, rng in orders():
        sizes = order.length, order.global_batch, order.micro_batch
        second = WholeEpochs(*sizes, seed=order.seed, first_epoch=1)
        steps = range(-(-2 * order.length // order.global_batch))
        expected = [index for step in steps for index in order.samples(step)]
        ranks = rng.randint(1, 5)

        found = []
        for step in range(second.steps_in_epoch):
            turns = zip(
                *(second.micro_batches(step, rank, ranks) for rank in range(ranks)), strict=True
            )
            batches = [batch for turn in turns for batch in turn if not batch.is_padding]
            assert len(batches) == second.count_micro_batches(step)
            found += [index for batch in batches for index in batch.samples]
        assert found == expected[order.length : 2 * order.length]


def test_a_billion_samples_need_no_memory_and_no_replay():
    tracemalloc.start()
    samples = GlobalBatchSampler(10**9, 1000, 8).samples(987_654_321)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 1 << 20
    assert len(set(samples)) == 1000
    assert set(Counter(index // 10**8 for index in samples)) == set(range(10))


def test_every_sample_is_as_likely_in_every_place():
    seen = Counter(
        pair
        for step in range(3000)
        for pair in enumerate(GlobalBatchSampler(5, 5, 1).samples(step))
    )
    assert len(seen) == 25 and all(500 < times < 700 for times in seen.values())


def test_without_shuffling_the_order_is_the_datasets():
    assert GlobalBatchSampler(5, 4, 2, shuffle=False).samples(1) == [4, 0, 1, 2]


def test_the_order_is_the_one_that_stored_jobs_have_begun():
    assert GlobalBatchSampler(1000, 5, 3, seed=7).micro_batches(400, 0, 1) == [
        ([712, 544, 108], 6595519286104948780, False),
        ([675, 52], 1853320462532599636, False),
    ]

import random

from elastic.launcher.output.lines import LineBuffer, Screen


def shown(writes, terminal=False):
    screen = Screen(terminal)
    buffers = {}
    return b"".join(
        screen.render(who, b"[%s] " % who.encode(), ready)
        for who, data in writes
        if (ready := buffers.setdefault(who, LineBuffer()).feed(data))
    )


def test_lines_are_whole_however_the_bytes_are_cut_and_mixed():
    for seed in range(300):
        rng = random.Random(seed)
        lines = {w: [w.encode() * rng.randint(0, 9) + b"\n" for _ in range(5)] for w in "abc"}
        rest = {who: b"".join(lines[who]) for who in lines}
        writes = []
        while waiting := [who for who in rest if rest[who]]:
            who = rng.choice(waiting)
            size = rng.randint(1, 12)
            writes.append((who, rest[who][:size]))
            rest[who] = rest[who][size:]

        output = shown(writes).splitlines(keepends=True)

        assert len(output) == 15
        for who in lines:
            assert [x[4:] for x in output if x.startswith(b"[%s] " % who.encode())] == lines[who]


def test_a_bar_is_redrawn_behind_its_prefix():
    assert shown([("a", b"\r10%"), ("a", b"\r20%"), ("a", b"\n")]) == b"\r[a] 10%\r[a] 20%\n"
    assert shown([("a", b"10%\r"), ("a", b"20%\r"), ("a", b"\n")]) == b"[a] 10%\r[a] 20%\r\n"


def test_nobody_writes_into_anothers_bar():
    writes = [("a", b"\r10%"), ("b", b"hello\n"), ("a", b"\r20%")]

    assert shown(writes) == b"\r[a] 10%\n[b] hello\n\r[a] 20%"


def test_bars_share_a_line_on_a_terminal():
    assert shown([("a", b"\r10%"), ("b", b"\r5%")], True) == b"\r[a] 10%\r\x1b[K\r[b] 5%"


def test_a_prefix_that_torch_has_added_is_not_doubled():
    assert shown([("a", b"[a] Traceback\nplain\r\n")]) == b"[a] Traceback\n[a] plain\r\n"

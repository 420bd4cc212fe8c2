"""Machines for tests and benchmarks: network namespaces on one bridge, with no other route."""

import contextlib
import os
import subprocess


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, timeout=30)


class Machine:
    def __init__(self, namespace: str, number: int) -> None:
        self.namespace = namespace
        self.address = f"10.77.0.{number}"
        self.hardware_address = f"02:00:00:00:00:{number:02x}"
        self.address6 = f"fd77::{number}"

    def command(self, *words: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *words]

    def block(
        self, other: "Machine | None" = None, *, incoming: bool = True, outgoing: bool = True
    ) -> None:
        """Drops packets without a word, from and to one machine or all."""
        rules = ["add table inet test"]
        for hook, side, wanted in [("input", "saddr", incoming), ("output", "daddr", outgoing)]:
            match = f"ip {side} {other.address}" if other else f'{hook[0]}ifname "eth0"'
            rules.append(f"add chain inet test {hook} {{ type filter hook {hook} priority 0; }}")
            rules += [f"add rule inet test {hook} {match} drop"] * wanted
        subprocess.run(self.command("nft", "-f", "-"), input="\n".join(rules).encode(), check=True)

    def reject(self) -> None:
        """Answers every packet that comes with a reset, as some firewalls do."""
        rules = [
            "add table inet test",
            "add chain inet test input { type filter hook input priority 0; }",
            'add rule inet test input iifname "eth0" tcp flags != rst reject with tcp reset',
        ]
        subprocess.run(self.command("nft", "-f", "-"), input="\n".join(rules).encode(), check=True)

    def take_address_of(self, other: "Machine") -> None:
        """Replaces a machine that is gone for good."""
        ip("-n", other.namespace, "link", "set", "eth0", "down")
        # Or the others would need a minute to forget the old one.
        ip("-n", self.namespace, "link", "set", "eth0", "address", other.hardware_address)
        ip("-n", self.namespace, "address", "flush", "dev", "eth0")
        ip("-n", self.namespace, "address", "add", f"{other.address}/24", "dev", "eth0")
        self.address = other.address

    def heal(self) -> None:
        subprocess.run(self.command("nft", "flush", "ruleset"), check=True)


class Network:
    def __init__(self) -> None:
        self._switch = f"elastic-{os.getpid()}"
        self._namespaces = [self._switch]
        ip("netns", "add", self._switch)
        ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")

    def machine(self) -> Machine:
        number = len(self._namespaces)
        machine = Machine(f"{self._switch}-{number}", number)
        name = machine.namespace
        port = f"port{number}"
        ip("netns", "add", name)
        self._namespaces.append(name)
        peer = ["peer", "name", port, "netns", self._switch]
        ip(
            "-n",
            name,
            "link",
            "add",
            "eth0",
            "address",
            machine.hardware_address,
            "type",
            "veth",
            *peer,
        )
        ip("-n", self._switch, "link", "set", port, "master", "bridge0", "up")
        ip("-n", name, "address", "add", f"{machine.address}/24", "dev", "eth0")
        ip("-n", name, "address", "add", f"{machine.address6}/64", "dev", "eth0", "nodad")
        for link in ("lo", "eth0"):
            ip("-n", name, "link", "set", link, "up")
        return machine

    def close(self) -> None:
        for name in self._namespaces:
            with contextlib.suppress(subprocess.CalledProcessError):
                ip("netns", "delete", name)

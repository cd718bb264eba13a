"""Tests one notebook with nbval, and saves a copy with the outputs of that same run.

    python under_nbval.py NOTEBOOK EXECUTED KERNEL_NAME

nbval fails each cell that raises. It keeps no outputs, so nbclient assembles them from the kernel's
messages as nbval reads them, including the displays that a cell updates in place.
"""

import sys
from contextlib import suppress

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionComplete


class OutputRecorder:
    """A pytest plugin. nbval makes a test of each code cell, whose parent is the notebook."""

    def __init__(self, destination):
        self.destination = destination
        self.client = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        file = item.parent
        if self.client is None:
            self.client = NotebookClient(nbformat.read(file.path, 4), record_timing=False)
            self.client.kc = file.kernel.kc
        index = next(n for n, cell in enumerate(file.nb.cells) if cell is item.cell)
        self.client.clear_before_next_output = False  # as nbclient starts each cell
        receive = file.get_kernel_message

        def receive_and_record(**options):
            message = receive(**options)
            with suppress(CellExecutionComplete):
                self.client.process_message(message, self.client.nb.cells[index], index)
            return message

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(file, "get_kernel_message", receive_and_record)
            return (yield)

    def pytest_sessionfinish(self):
        if self.client is not None:
            nbformat.write(self.client.nb, self.destination)


if __name__ == "__main__":
    notebook, executed, kernel_name = sys.argv[1:]
    arguments = [
        *("-p", "nbval.plugin", "-p", "no:cacheprovider"),
        "--nbval-lax",  # the notebooks are committed without outputs to compare
        f"--nbval-kernel-name={kernel_name}",
        "--nbval-kernel-startup-timeout=300",
        "--nbval-cell-timeout=900",
        "--exitfirst",
        notebook,
    ]
    sys.exit(pytest.main(arguments, plugins=[OutputRecorder(executed)]))

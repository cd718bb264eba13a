"""Runs a notebook in a real kernel of any Python, from the current folder."""

from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient


def command(python):
    return [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]


def execute(notebook, python):
    """Fill in the notebook's outputs. An error is one of them, and does not stop the run."""
    manager = AsyncKernelManager(kernel_name="python3")
    manager.kernel_spec.argv = command(python)
    client = NotebookClient(notebook, manager, allow_errors=True, timeout=900, startup_timeout=300)
    return client.execute(cleanup_kc=True)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def errors(notebook):
    return ["\n".join(o.traceback) for o in outputs(notebook) if o.output_type == "error"]

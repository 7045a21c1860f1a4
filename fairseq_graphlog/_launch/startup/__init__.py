"""The folder that is put on the command's PYTHONPATH. Its modules import no other of ours."""

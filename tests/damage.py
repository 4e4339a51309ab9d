"""Ways to damage a stored file."""

import os

import pyarrow.parquet as pq


def flip_bit(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def flip_a_data_bit(file):
    chunk = pq.read_metadata(file).row_group(0).column(1)
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    flip_bit(file, start + chunk.total_compressed_size // 2)


def cut_in_half(file):
    os.truncate(file, file.stat().st_size // 2)


DAMAGES = [flip_a_data_bit, cut_in_half, os.remove]

"""English sentences as the Piper voice takes them. Needs the program `espeak-ng`."""

import json
import subprocess
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.models.catalogue import DOWNLOADED

SENTENCES = (
    "The train to the coast leaves from platform four.",
    "Good morning.",
    "Nobody had told the new librarian that the cellar floods whenever it rains for a week.",
    "Turn left after the bridge and follow the river.",
    "Your parcel will arrive tomorrow between nine and eleven.",
    "She put the kettle on and opened every window in the house.",
    "It is raining again.",
    "The committee will publish its report once the last witness has been heard.",
    "Please keep your belongings with you.",
    "A small boat drifted past the lighthouse just before dawn.",
    "Stir the sauce gently until it thickens and then take it off the heat.",
    "We are closed on Sundays.",
)


def spoken_sentences() -> list[dict[str, np.ndarray]]:
    repository, model = DOWNLOADED["piper"]
    voice = json.loads(Path(hf_hub_download(repository, f"{model}.json")).read_bytes())
    ids = voice["phoneme_id_map"]

    def request(sentence: str) -> dict[str, np.ndarray]:
        command = ["espeak-ng", "-q", "--ipa", "-v", voice["espeak"]["voice"], sentence]
        phonemes = subprocess.check_output(command, encoding="utf-8").strip()
        # A start, an end, and a pad between any two symbols.
        symbols = [number for symbol in "_".join(f"^{phonemes}.$") for number in ids[symbol]]
        return {
            "input": np.array([symbols]),
            "input_lengths": np.array([len(symbols)]),
            # Without noise, both engines make speech of the same length.
            "scales": np.array([0, 1, 0], np.float32),
        }

    return list(map(request, SENTENCES))

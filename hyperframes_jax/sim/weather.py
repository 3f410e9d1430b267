"""The lighting and weather parameters of a world, and a clip's `conditions.json`. This module needs no JAX."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import read_dataclass, write_dataclass

WEATHERS = ("day", "dusk", "rain", "fog")
OVERCAST_PROBABILITY = 0.25
FORMAT_VERSION = 1
FILE_NAME = "conditions.json"


@dataclass(frozen=True)
class Light:
    """The sun and the sky. Intensities are factors on display values, not on radiance."""

    azimuth: float = 2.0
    elevation: float = 0.8
    """The sun's azimuth and elevation are in radians."""
    sun: float = 0.6
    """The intensity of direct light."""
    ambient: float = 0.6
    cloud: float = 0.3
    """The cloud cover: 0 is clear, and about 1 is overcast."""
    visibility_m: float = 900.0
    """The depth at which haze halves the contrast."""
    sun_tint: tuple[float, float, float] = (1.0, 1.0, 1.0)

    @classmethod
    def sample_daylight(cls, rng: np.random.Generator) -> "Light":
        """Return the light of a random sunny or overcast day."""
        is_overcast = rng.random() < OVERCAST_PROBABILITY
        return cls(
            azimuth=rng.uniform(-np.pi, np.pi),
            elevation=rng.uniform(0.45, 1.15),
            sun=rng.uniform(0, 0.15) if is_overcast else rng.uniform(0.5, 0.9),
            ambient=rng.uniform(0.8, 1) if is_overcast else rng.uniform(0.48, 0.68),
            cloud=rng.uniform(0.8, 1.2) if is_overcast else rng.uniform(0, 0.6),
            visibility_m=rng.uniform(500, 2000),
        )

    @property
    def sun_direction(self) -> Float[np.ndarray, "3"]:
        """The unit vector towards the sun, in the world frame."""
        horizontal = np.cos(self.elevation)
        return np.array([horizontal * np.cos(self.azimuth), horizontal * np.sin(self.azimuth), np.sin(self.elevation)])


@dataclass(frozen=True)
class Weather:
    """Effects that are applied to a shaded image. The defaults describe a dry, clear day, and have no effect."""

    name: str = "day"
    daylight: float = 1.0
    """Below 1 it is dusk: surfaces are dimmed by this factor, and lit by lamps."""
    lamp_brightness: float = 0.0
    """The brightness of the lamps' glow."""
    fog_m: float = np.inf
    """The range at which an object's contrast falls to 5%."""
    rain: float = 0.0
    """The rain's intensity from 0 to 1, which sets the ground's wetness and the number of streaks and drops."""
    noise: float = 0.0
    """The additional standard deviation of the image noise, from the camera's higher gain."""


def make_weather(name: str, light: Light, rng: np.random.Generator) -> tuple[Weather, Light]:
    """Return random parameters for the weather `name`, and the daytime `light` adapted to it."""
    if name not in WEATHERS:
        raise InputError(f"no weather {name!r}; choose from {', '.join(WEATHERS)}")
    if name == "dusk":
        sunset = replace(light, elevation=rng.uniform(0.07, 0.2), sun=0.9, ambient=0.62, sun_tint=(1.5, 0.8, 0.4))
        dusk = Weather(name, daylight=rng.uniform(0.38, 0.55), lamp_brightness=1.0, noise=rng.uniform(0.012, 0.024))
        return dusk, sunset
    overcast = replace(light, sun=0.0, ambient=rng.uniform(0.62, 0.8), cloud=1.3)
    if name == "rain":
        rain = Weather(name, lamp_brightness=0.6, fog_m=rng.uniform(180, 400), rain=rng.uniform(0.6, 1), noise=0.005)
        return rain, overcast
    if name == "fog":
        return Weather(name, lamp_brightness=0.6, fog_m=rng.uniform(45, 90), noise=0.003), overcast
    return Weather(), light


@dataclass(frozen=True)
class Conditions:
    """The recording conditions of a clip, by which its scores are grouped."""

    weather: str
    """The simulator writes day, dusk, rain or fog. A real clip may use any name."""

    def write(self, clip_directory: Path) -> None:
        """Write `conditions.json` into `clip_directory`."""
        write_dataclass(clip_directory / FILE_NAME, self, FORMAT_VERSION)

    @classmethod
    def read(cls, clip_directory: Path) -> "Conditions | None":
        """Read `conditions.json` from `clip_directory`, or return None if there is no such file."""
        path = clip_directory / FILE_NAME
        if not path.exists():
            return None
        weather = read_dataclass(path, cls, FORMAT_VERSION).weather
        if not isinstance(weather, str) or not weather.strip():
            raise InputError(f'{path}: "weather" must be a name, such as "rain"')
        return cls(weather.strip().lower())

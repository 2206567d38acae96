"""How each function is called: by the names in its signature, or else by a line of its own.

A *form* is the source of a call with holes. ``{kind}`` is a method of `Arguments`, and ``{a|b}`` is
a choice of texts.
"""

from __future__ import annotations

import functools
import inspect
import random
import re

from refshard_backends._jax.library.vocabulary import functions


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: form for names, form in table.items() for name in names.split()}


# By the name of a parameter. One that is required and is not here is an array.
_REQUIRED = _by_name(
    {
        "axis axis1 source": "{axis}",
        "axis2 destination": "{any_axis}",
        "axes": "{axes}",
        "key": "{key}",
        "seed": "{position}",
        "shape new_shape": "{other_shape}",
        "dtype": "{'int32'|'float32'|'bool'}",
        "arrays tup keys choices choicelist": "{arrays_list}",
        "condition mask": "{mask}",
        "indices ind": "{indices}",
        "n N M num_classes": "{length}",
        "k deg repeats reps indices_or_sections": "{small}",
        "kth": "{within}",
        "shift": "{offset}",
        "fill_value val": "{scalar}",
        "pad_width": "{widths}",
        "bins xp": "{ascending}",
        "fp": "{few}",
    }
)
# A function gets each of these that it has, at times.
_OPTIONAL = _by_name(
    {
        "axis": "{axis}",
        "axes": "{axes}",
        "keepdims descending endpoint include_initial rowvar density increasing lower full_matrices"
        " return_index return_inverse return_counts return_indices invert right replace independent"
        " unit_diagonal upper compute_uv approximate antialias return_sign": "{flag}",
        "where": "{mask}",
        "weights": "{weights}",
        "prepend append to_begin to_end": "{scalar}",
        "initial fill_value": "{-2|0|5}",
        "k offset": "{offset}",
        "n ddof": "{small}",
        "num num_segments M N": "{length}",
        "ord": "{1|2|inf|-inf|0|-1}",
        "side": "{'left'|'right'}",
        "norm": "{'ortho'|'forward'}",
        "trans": "{0|1}",
        "s": "{other_shape}",
    }
)
# These are always given: `jit` needs them, or the result would be a scalar.
_ALWAYS = {"size": "{length}", "shape": "{own_shape}"}

_CONVOLUTION = "mode={'full'|'same'|'valid'}"
_METHOD = "{'nearest'|'linear'|'cubic'|'lanczos3'}"
_QUANTILE = "method={'linear'|'lower'|'higher'|'midpoint'|'nearest'}"
_PADDING = "'constant'|'edge'|'reflect'|'symmetric'|'wrap'|'maximum'|'minimum'|'mean'|'linear_ramp'"
_SEARCH = "method={'scan'|'sort'|'compare_all'}"
# By module, the leading arguments of the functions whose signatures do not tell enough.
_LEADING = {
    "jax.numpy": {
        "add subtract multiply maximum minimum logaddexp logaddexp2 logical_and logical_or"
        " logical_xor bitwise_and bitwise_or bitwise_xor broadcast_arrays": "{array},{array}",
        "negative atleast_1d atleast_2d atleast_3d gradient unwrap": "{array}",
        "apply_along_axis": "{jnp.sort|jnp.cumsum|jnp.argmax},{axis},{array}",
        "apply_over_axes": "{jnp.sum|jnp.max},{array},{axes}",
        "arange": "{offset},{9|12|16},{small}",
        "bincount": "{indices},length={length}",
        "broadcast_to": "{array},({small},)+{own_shape}",
        "choose": "{labels},{arrays_list},mode={'wrap'|'clip'}",
        "clip": "{array},{array},{array}",
        "compress": "{along},{array},axis={axis}",
        "convolve correlate": "{vector},{vector}," + _CONVOLUTION,
        "delete": "{array},{within},axis={axis}",
        "diag_indices_from tril_indices_from triu_indices_from": "{matrix}",
        "einsum": "{'...i,...i->...'|'i...,i...->...'|'...i,...j->ij'|'ij,kj->ki'},{same},{same}",
        "fill_diagonal": "{plane},{few},wrap={flag},inplace=False",
        "histogram2d": "{along},{along},bins={small}",
        "indices": "{own_shape}",
        "insert": "{array},{position},{scalar},axis={axis}",
        "intersect1d setdiff1d setxor1d union1d polyadd polysub polymul polydiv polyval ix_"
        " meshgrid": "{vector},{vector}",
        "isin": "{array},{vector},method={'compare_all'|'binary_search'|'sort'}",
        "kaiser": "{length},{scalar}",
        "mask_indices": "{length},jnp.triu",
        "pad": "{array},{widths},mode={" + _PADDING + "}",
        "percentile nanpercentile quantile nanquantile": "{array},{fractions}," + _QUANTILE,
        "piecewise": "{array},[{mask},{mask}],[jnp.negative,jnp.square,3]",
        "place": "{array},{mask},{few},inplace=False",
        "poly polyder polyint vander": "{vector}",
        "polyfit": "{ascending},{few},1",
        "put": "{array},{distinct},{few},inplace=False",
        "put_along_axis": "{array},{ranks},{same},axis={axis},inplace=False",
        "ravel_multi_index": "({indices},{indices}),({length},{length}),mode={'wrap'|'clip'}",
        "repeat": "{array},{small},total_repeat_length={None|None|8}",
        "reshape": "{array},{regrouped},order={'C'|'F'}",
        "roots": "{ascending},strip_zeros=False",
        "searchsorted": "{ascending},{array}," + _SEARCH,
        "select": "[{mask},{mask}],[{same},{same}]",
        "take": "{array},{stray},mode={'fill'|'clip'|'wrap'}",
        "take_along_axis": "{array},{labels},axis={axis}",
        "unpackbits": "jnp.astype({array},'uint8')",
        "where": "{mask},{array},{array},size=None,fill_value=None",
    },
    "jax.numpy.linalg": {
        "cholesky det eig eigh eigvals eigvalsh inv slogdet cond matrix_rank": "{matrix}",
        "cross": "jnp.resize({array},(4,3)),jnp.resize({array},(4,3))",
        "lstsq solve": "{matrix},{tall}",
        "matrix_power": "{matrix},{offset}",
        "multi_dot": "[{matrix},{matrix},{tall}]",
        "pinv qr svd svdvals": "{matrix}",
        "tensorinv": "{matrix},1",
        "tensorsolve": "{matrix},{few}",
    },
    "jax.nn": {
        "dot_product_attention": "{heads},{heads},{heads},is_causal={flag}",
        "one_hot": "{labels},{length}",
    },
    "jax.image": {
        "resize": "{array},{other_shape}," + _METHOD,
        "scale_and_translate": "{plane},({length},{length}),(0,1),jnp.array([2.,.5]),"
        "jnp.array([1.,-1.]),{'linear'|'cubic'}",
    },
    "jax.ops": {"segment_sum segment_prod segment_max segment_min": "{array},{segments}"},
    "jax.random": {
        "ball": "{key},{small}",
        "bernoulli geometric": "{key},{probabilities}",
        "binomial": "{key},{weights},{probabilities}",
        "categorical": "{key},{array},shape=None",
        "choice": "{key},{array},shape=({length},)",
        "dirichlet": "{key},{array},shape=None",
        "fold_in": "{key},{position}",
        "key_data": "{key}",
        "multinomial": "{key},{length},{probabilities}",
        "multivariate_normal": "{key},{few},{matrix}",
        "orthogonal": "{key},{small}",
        "randint": "{key},{own_shape},{offset},{9|100}",
        "wrap_key_data": "jax.random.key_data(jax.random.split({key},{length}))",
    },
    "jax.scipy.linalg": {
        "block_diag": "{plane},{plane}",
        "cho_factor cholesky det eigh expm hessenberg inv lu lu_factor polar qr schur sqrtm"
        " svd": "{matrix}",
        "cho_solve": "({matrix},{flag}),{tall}",
        "eigh_tridiagonal": "{few},jnp.diff({ascending}),eigvals_only=True",
        "expm_frechet rsf2csf": "{matrix},{matrix}",
        "solve_sylvester": "{matrix},{matrix},{matrix}",
        "leslie": "{few},jnp.diff({few})",
        "lu_solve": "jax.scipy.linalg.lu_factor({matrix}),{tall}",
        "solve solve_triangular": "{matrix},{tall}",
    },
    "jax.scipy.ndimage": {
        "map_coordinates": "{plane},[{array},{same}],order={0|1},"
        "mode={'constant'|'nearest'|'wrap'|'mirror'|'reflect'}",
    },
    "jax.scipy.signal": {
        "convolve correlate": "{vector},{vector},method={'direct'|'fft'}," + _CONVOLUTION,
        "convolve2d correlate2d fftconvolve": "{plane},{plane}," + _CONVOLUTION,
        "csd": "{array},{same},nperseg={2|3|4}",
        "stft welch": "{array},nperseg={2|3|4}",
    },
    "jax.scipy.special": {
        "multigammaln": "{array},{small}",
        "iv": "{small},{array}",
        "zeta": "{array},{array}",
        "sph_harm_y": "jnp.arange(4),jnp.arange(4),jnp.resize({few},4),jnp.resize({few},4),n_max=3",
    },
    "jax.scipy.stats": {"rankdata": "{array},method={'average'|'min'|'max'|'dense'|'ordinal'}"},
    "jax.scipy.stats.multivariate_normal": {"logpdf pdf": "{few},{few},{matrix}"},
    "jax.scipy.stats.multinomial": {"logpmf pmf": "{labels},{length},{probabilities}"},
}
_OWN = {
    f"{module}.{name}": form
    for module, table in _LEADING.items()
    for name, form in _by_name(table).items()
}

_UPDATE = "{add|subtract|multiply|min|max}"
_MODE = "mode={'drop'|'clip'}"
_POOL = "{window},{window},{'SAME'|'VALID'}"
# Forms that are no call of one function of the modules.
IDIOMS = {
    "x[slices]": "{same}[{slices}]",
    "x[i]": "{same}[{indices}]",
    "x[..., i]": "{same}[...,{indices}]",
    "x[i, j]": "{same}[{indices},{indices}]",
    "x[scalar]": "{same}[{position}]",
    "x.at[i].get": "{same}.at[{stray}].get(mode={'fill'|'clip'},fill_value=7)",
    "x.at[i, j].get": "{same}.at[{stray},{stray}].get(mode={'fill'|'clip'},fill_value=7)",
    "x.at[slices].set(scalar)": "{same}.at[{slices}].set({scalar})",
    "x.at[slices].set": "{same}.at[{slices}].set({same}[{slices}])",
    "x.at[slices].add": "{same}.at[{slices}]." + _UPDATE + "({same}[{slices}])",
    "x.at[slices].apply": "{same}.at[{slices}].apply(jnp.negative)",
    "x.at[slices].divide": "{same}.at[{slices}].{divide|power}(2)",
    "x.at[scalar].set": "{same}.at[{position}].{set|add}({scalar})",
    "x.at[i].set": "{same}.at[{distinct}].set({rows},unique_indices={flag})",
    "x.at[i].add": "{same}.at[{stray}]." + _UPDATE + "({rows}," + _MODE + ")",
    "x.at[..., i].add": "{same}.at[...,{indices}]." + _UPDATE + "({few})",
    "x.at[i, j].set": "{plane}.at[{distinct},{distinct}].set({few})",
    "x.at[i, j].add": "{plane}.at[{stray},{stray}]." + _UPDATE + "({few}," + _MODE + ")",
    "shift left": "{same}.at[:-1].set(v0[1:]).at[-1].set(0)",
    "shift right": "{same}.at[1:].{set|add}(v0[:-1])",
    "ufunc.accumulate": "jnp.{add|multiply|subtract}.accumulate({same},axis={axis})",
    "ufunc.reduce": "jnp.{add|multiply|subtract|logical_xor}.reduce({same},axis={axis})",
    "ufunc.at": "jnp.{add|multiply}.at({same},{indices},{scalar},inplace=False)",
    "ufunc.reduceat": "jnp.add.reduceat({same},{distinct},axis={axis})",
    "max-pool": "jax.lax.reduce_window({same},-inf,jax.lax.max," + _POOL + ")",
    "sum-pool": "jax.lax.reduce_window({same},0.,jax.lax.add," + _POOL + ")",
    "running extreme": "jax.lax.{cummax|cummin|cumlogsumexp}({same},{any_axis},{flag})",
    "associative_scan": "jax.lax.associative_scan(jnp.add,{same},{flag},{any_axis})",
    "distributed fft": "jnp.fft.{fft|ifft|fft2|ifftn}({signals})",
    "top_k": "jax.lax.top_k({same},{small})",
}

# These cannot run under `jit`, or only on a GPU.
_LEFT_OUT = re.compile(r".*\.(trim_zeros|scaled_dot_general|scaled_matmul|funm)")
_OF_ELEMENTWISE = {"x", "y", "x1", "x2", "args", "val", "alpha"}  # the names of their parameters
_DOMAINS = {
    # Outside their domains, some of these loop for ever.
    "positive": r"jax\.(random\.|scipy\.(special\.(?!.*softmax|logsumexp)|stats\.\w+\.)).*",
    "finite": r".*\.linalg\.(?!.*norm).*",
    "whole": r".*\.(bitwise_.*|.*_shift|invert|gcd|lcm|packbits)",
}


@functools.cache
def names() -> tuple[str, ...]:
    """Each function once, whatever its aliases, and then the idioms."""
    usable = [name for name in functions() if not _LEFT_OUT.fullmatch(name)]
    by_function = {id(functions()[name]): name for name in sorted(usable, key=_OWN.__contains__)}
    return (*sorted(by_function.values()), *IDIOMS)


def domain_of(name: str) -> str:
    return next((kind for kind, names in _DOMAINS.items() if re.fullmatch(names, name)), "")


def moves_data(name: str) -> bool:
    """A guess, from its signature. The rest are elementwise, or slow to compile."""
    if name in IDIOMS:
        return True
    parameters = inspect.signature(functions()[name]).parameters.keys() - {"dtype", "out", "where"}
    is_elementwise = parameters <= _OF_ELEMENTWISE
    return not is_elementwise and domain_of(name) in ("", "finite")


def form_of(name: str, rng: random.Random) -> str:
    if name in IDIOMS:
        return IDIOMS[name]
    parameters = inspect.signature(functions()[name]).parameters.values()
    given = [_OWN[name]] if name in _OWN else []
    for each in parameters:
        is_required = each.default is each.empty
        chance = 0.7 if each.name == "axis" else 0.3
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        if is_required and name not in _OWN:
            keyword = f"{each.name}=" if each.kind is each.KEYWORD_ONLY else ""
            is_number = "scipy" in name and each.name in ("n", "k") and rng.random() < 0.5
            given.append(keyword + ("{same}" if is_number else _REQUIRED.get(each.name, "{array}")))
        elif any(re.search(rf"\b{each.name}=", text) for text in given):
            continue
        elif each.name in _ALWAYS and (not is_required or each.kind is each.KEYWORD_ONLY):
            given.append(f"{each.name}={_ALWAYS[each.name]}")
        elif not is_required and each.name in _OPTIONAL and rng.random() < chance:
            given.append(f"{each.name}={_OPTIONAL[each.name]}")
    return f"{name.replace('jax.numpy.', 'jnp.')}({','.join(given)})"

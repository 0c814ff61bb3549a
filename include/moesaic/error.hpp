#pragma once

#include <stdexcept>

namespace moesaic {

/// Base of everything the library throws. Thrown itself when the system fails: a CUDA call, a file, memory.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// An argument or a checkpoint that cannot be used. Thrown before any launch, so the layer stays usable.
struct ValueError : Error {
  using Error::Error;
};

/// A tensor of the wrong element type.
struct TypeError : ValueError {
  using ValueError::ValueError;
};

}  // namespace moesaic

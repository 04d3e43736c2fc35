// The objects' masks: a plane for each target row, or a map for each image that numbers its rows from 1.
#pragma once

#include "loss/objects.h"
#include "masks/planes.h"

namespace yf {

// Where one object's mask is.
struct MaskSource {
  int32_t plane;
  float key;  // its number in the map, or 0 if the plane is its own

  YF_INLINE Mask holds(Floats values) const { return key == 0.0f ? values != 0.0f : values == key; }
};

struct TrueMasks {
  Objects objects;
  Groups groups;
  Planes planes;
  const int32_t* keys;  // by row; null without a map

  YF_INLINE MaskSource source(int32_t row) const {
    return keys ? MaskSource{objects.image[row], to_float(keys[row])} : MaskSource{row, 0.0f};
  }
};

// `targets` are the rows, and masks [T, h, w] or a map [N, 1, h, w].
TrueMasks read_masks(Device& device, const Head& head, const Tensors& targets);

// The same masks at the size of `like`, by the nearest pixel.
TrueMasks at_size_of(Device& device, TrueMasks masks, const Planes& like);

// By row: how many pixels each object's mask has.
const int32_t* count_pixels(Device& device, const TrueMasks& masks);

}  // namespace yf

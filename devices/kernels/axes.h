// Walking strided operands of any rank. Strides count elements. OPERANDS is defined before this file.

#define MAX_AXES 8

typedef struct { int64_t size, strides[OPERANDS]; } Axis;

// Innermost first. Axes that form one run in every operand are already joined, and there is at least one.
typedef struct {
  int64_t rank;
  Axis at[MAX_AXES];
} Axes;

// Each operand's offset at a row-major position among the axes from `first` outward.
MG_INLINE void mg_locate(const Axes* axes, int first, int64_t position, int64_t* offsets) {
  for (int i = 0; i < OPERANDS; i++) offsets[i] = 0;
  for (int axis = first; axis < axes->rank; axis++) {
    const int64_t outer = axis + 1 < axes->rank ? position / axes->at[axis].size : 0;
    for (int i = 0; i < OPERANDS; i++) offsets[i] += (position - outer * axes->at[axis].size) * axes->at[axis].strides[i];
    position = outer;
  }
}

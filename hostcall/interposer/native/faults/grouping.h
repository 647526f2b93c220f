// How a launch asks for its blocks to run together. It cannot be run again without that.
#pragma once

#include <array>

#include "hooks/driver.h"

namespace hostcall {

struct Grouping {
  std::array<u8, 3> cluster = {};  // zeros if the launch gives no size
  bool is_cooperative = false;

  void add(CUlaunchAttributeID id, const CUlaunchAttributeValue& value) {
    if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) is_cooperative = value.cooperative;
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      cluster = {u8(value.clusterDim.x), u8(value.clusterDim.y), u8(value.clusterDim.z)};
  }

  static Grouping of(CUgraphNode node) {
    Grouping found;
    for (auto id : {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION})
      if (CUlaunchAttributeValue value{}; !DRIVER(cuGraphKernelNodeGetAttribute)(node, id, &value))
        found.add(id, value);
    return found;
  }
};

}  // namespace hostcall

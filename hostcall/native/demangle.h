// A C++ name as it is written. Others stay as they are.
#pragma once

#include <cxxabi.h>

#include <memory>
#include <string>

namespace hostcall {

inline std::string demangle(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;  // or a kernel named `f` would be `float`
  std::unique_ptr<char, decltype(&free)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), free);
  return name ? name.get() : symbol;
}

}  // namespace hostcall

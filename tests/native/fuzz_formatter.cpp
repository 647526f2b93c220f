// The formatter against the C library where a call is well formed, and its limits where it is not.
#include <string>

#include "reading/formatter.h"
#include "support.h"

using namespace hostcall;

namespace {

// A call, and the text that the C library makes of it.
struct Call {
  std::string format, text;
  Words row;

  void push(u64 value) { row.push_back(value), row.push_back(value >> 32); }

  void expect(const std::string& spec, auto value) {
    char made[1024];
    int size = std::snprintf(made, sizeof made, spec.c_str(), value);
    CHECK(size >= 0 && size < int(sizeof made));
    text.append(made, size);
  }
};

double any_real(Random& random) {
  switch (random.below(4)) {
    case 0: return std::bit_cast<double>(random.next());
    case 1: return double(long(random.edgy())) / 1000;
    case 2: return double(random.below(1 << 16)) / 256;  // these round from exactly half way
    default:
      return random.pick({0.0, -0.0, 0.5, 9.9999995, 0x1p53, 0x1p-1074, 1e308, __builtin_inf(),
                          __builtin_nan("")});
  }
}

void add_conversion(Random& random, Call& call) {
  // The library gets the values of stars as digits.
  std::string spec = "%";
  for (char flag : {'-', '+', ' ', '#', '0'})
    if (random.one_in(5)) spec += flag;
  call.format += spec;
  for (const char* lead : {"", "."}) {
    if (random.one_in(2)) continue;
    int value = random.below(random.one_in(8) ? 300 : 22) + !*lead;
    std::string digits = lead + std::to_string(value);
    if (random.one_in(4)) {
      bool negative = random.one_in(4);
      call.format += lead, call.format += '*';
      call.row.push_back(negative ? -value - !!*lead : value);
      spec += !negative ? digits : *lead ? "" : "-" + digits;
    } else {
      call.format += digits, spec += digits;
    }
  }
  auto end_with = [&](const char* length, char letter) {
    call.format += length, call.format += letter;
    spec += length, spec += letter;
  };

  u64 value = random.edgy();
  switch (random.below(6)) {
    case 0:
      end_with(random.pick({"", "h", "hh"}), "diuoxX"[value % 6]);
      call.row.push_back(value), call.expect(spec, int(value));
      break;
    case 1:
      end_with(random.pick({"l", "ll", "z", "j", "t"}), "diuoxX"[value % 6]);
      call.push(value), call.expect(spec, value);
      break;
    case 2:
      if (random.one_in(2))
        end_with("", 'p'), call.push(value), call.expect(spec, reinterpret_cast<void*>(value));
      else
        end_with("", 'c'), call.row.push_back(value), call.expect(spec, int(value));
      break;
    case 3: {
      std::string text(random.below(40), 0);
      for (char& c : text) c = 1 + random.below(255);
      end_with("", 's'), call.expect(spec, text.c_str());
      // The device copies no more than the precision.
      if (size_t dot = spec.find('.'); dot != spec.npos)
        text.resize(std::min<size_t>(text.size(), std::atoi(&spec[dot + 1])));
      call.row.push_back(text.size());
      size_t at = call.row.size();
      call.row.resize(at + (text.size() + 3) / 4);
      std::memcpy(call.row.data() + at, text.data(), text.size());
      break;
    }
    default:
      double real = any_real(random);
      end_with("", "fffeegFEGaA"[random.below(11)]);
      call.push(std::bit_cast<u64>(real)), call.expect(spec, real);
  }
}

void well_formed_call(Random& random) {
  Call call;
  for (u32 count = random.below(5); count--;) {
    add_conversion(random, call);
    if (random.one_in(4)) call.format += " 100%% \xff", call.text += " 100% \xff";
  }
  Format format;
  format.parse(call.format, 0);
  Text text;
  CHECK(format.render(call.row, text) == 0);
  if (text.view() != call.text)
    std::fprintf(stderr, "'%s' gave '%.*s' for '%s'\n", call.format.c_str(), int(text.size()),
                 text.view().data(), call.text.c_str());
  CHECK(text.view() == call.text);

  if (call.row.empty()) return;
  Words short_row(call.row.begin(), call.row.begin() + random.below(call.row.size()));
  CHECK(format.render(short_row, text) & cut && text.view().ends_with("[cut]"));
}

void arbitrary_call(Random& random) {
  std::string made;
  for (u32 count = random.below(24); count--;) {
    if (random.one_in(3)) made += '%';
    if (random.one_in(3))
      made += random.pick({"*", ".*", "ls", "lc", "Lf", "hh", "70000", "99999999999", "\n"});
    else
      made += random.one_in(10) ? char(random.next())
                                : "-+ #0'.19lLzdiuoxXbBfFeEgGaAcspn"[random.below(32)];
  }
  // With no room to spare, so that a read past either end is caught.
  std::vector<char> bytes(made.begin(), made.end());
  Words row(random.below(16));
  for (u32& word : row) word = random.one_in(2) ? random.below(24) : random.edgy();

  call_text_limit = random.pick<size_t>({16, 1024, max_call_text});
  Format format;
  format.parse({bytes.data(), bytes.size()}, random.one_in(8) ? random.next() : 0);
  Text text;
  text.append("before");
  u32 problems = format.render(row, text);
  size_t size = text.size() - 6;
  CHECK(text.view().starts_with("before"));
  CHECK(size <= call_text_limit + (problems & cut ? std::strlen("[cut]\n") : 0));
  CHECK(format.ending() != Format::newline || text.view().ends_with('\n'));

  // One parse serves many calls.
  CHECK(format.render(row, text) == problems);
  CHECK(text.view().substr(6, size) == text.view().substr(6 + size));
}

}  // namespace

int main() {
  for_each_seed(20000, well_formed_call);
  for_each_seed(20000, arbitrary_call);
}

#include "support/device_test.hpp"

namespace moesaic::test {

::testing::AssertionResult is_refused(const std::function<void()>& call, std::initializer_list<std::string> texts) {
  try {
    call();
  } catch (const ValueError& error) {
    const std::string message = error.what();
    for (const std::string& text : texts) {
      if (message.find(text) == std::string::npos) {
        return ::testing::AssertionFailure() << '"' << message << "\" does not mention \"" << text << '"';
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "it was accepted";
}

}  // namespace moesaic::test

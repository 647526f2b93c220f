#include "launches/launch_sites.h"

#include "launches/progress.h"

namespace hostcall {
namespace {

constexpr size_t most_launch_sites = 1 << 16;

// Streams that have finished keep their slots until they are next polled.
WatchedContext* with_slot(WatchedContext& context, const StreamPlace& place, Lock& lock) {
  Stream& stream = *context.stream(place);
  if (context.log->has_slot(place.id, stream.slot) || (stream.last && stream.slot == no_slot))
    return &context;
  lock.unlock();
  free_slots(place);
  lock.lock();
  return process().find(place.context);
}

u64 site_key(const Stack& stack, const Work& work) {
  return mixed(stack.key(), u64(work.function));
}

void keep_site(WatchedContext& context, const LaunchSite& site, const Work& work,
               const Stack& stack) {
  auto known = context.kernels.find(work.function);
  Kernel* kernel = known == context.kernels.end() ? nullptr : known->second.get();
  if (kernel != site.kernel.get()) return;  // it has been forgotten while the mutex was not held
  if (context.launch_sites.size() == most_launch_sites) context.launch_sites = {};
  context.launch_sites.set(site_key(stack, work), {{std::shared_ptr<Kernel>(), kernel},
                                                   site.stack,
                                                   kernel ? kernel->parameters.data() : nullptr});
}

}  // namespace

[[gnu::cold, gnu::noinline]] WatchedContext* made_ready(LaunchSite& site, const Work& work,
                                                        const StreamPlace& place,
                                                        const Stack& stack, bool runs, Lock& lock) {
  WatchedContext* context = process().ready_to_launch(lock, place.context);
  site.kernel = process().kernel(lock, context, place.context, place.to_enter(), work.function);
  if (!runs || !(context = with_frames(context, stack, lock))) return nullptr;
  if (context->log->is_full() && !(context = with_slot(*context, place, lock))) return nullptr;
  if (!(context = await_turn(*context, place, lock))) return nullptr;
  site.stack = context->log->write(stack);
  keep_site(*context, site, work, stack);
  return context;
}

const LaunchSite* ready_site(WatchedContext* context, const Work& work, const StreamPlace& place,
                             const Stack& stack) {
  if (!context || !context->is_watched() || process().leaving) [[unlikely]]
    return nullptr;
  const LaunchSite* site = context->launch_sites.find(site_key(stack, work));
  if (!site || !context->log->is_good(site->stack) || context->stream(place)->turn.is_held())
      [[unlikely]]
    return nullptr;
  const LaunchSite& next = context->launch_sites.likely_next();
  if (next.kernel) __builtin_prefetch(&next.kernel->written);
  __builtin_prefetch(next.parameters);
  return site;
}

WatchedContext* with_frames(WatchedContext* context, const Stack& stack, Lock& lock) {
  if (context && context->is_watched() && !context->log->has(stack)) {
    ContextKey key = context->key;
    lock.unlock();  // a thread that has the loader's lock may be waiting for it
    stack.frames();
    lock.lock();
    context = process().find(key);
  }
  return context && context->is_watched() ? context : nullptr;
}

}  // namespace hostcall

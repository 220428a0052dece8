// Turns a route into numbers and one block of memory, and back. See `Exchange::copy_route`.
#pragma once

#include "runtime/rank_context.hpp"

namespace ferry {

RouteDescription description_of(const Route::Plan& plan);
void copy_memory(const Route::Plan& plan, Device& device, void* memory, Stream stream);
Route route_from(const RankContext& context, const RouteDescription& description, const Buffer& memory);

}  // namespace ferry

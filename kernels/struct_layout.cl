// Reports how the device lays out a struct. The host's header declares the type Subject, and defines MEMBERS
// as a list of the struct's members, each wrapped in OFFSET().
#include "subject.h"

#define OFFSET(member) *layout++ = (uint)((global char *)&subject->member - (global char *)subject);

// Stores the struct's size, then each member's offset.
kernel void struct_layout(global uint *layout)
{
    global Subject *subject = (global Subject *)layout;
    *layout++ = sizeof(Subject);
    MEMBERS
}
